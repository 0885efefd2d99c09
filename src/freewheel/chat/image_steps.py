"""Jinja that lets the steps of `template_steps.py`, which work on text, handle messages with images."""


def around(steps: str, placeholder: str) -> str:
    """Images become `placeholder` before the steps, and parts again for the model's own template."""
    return f"{{%- set fw_image = {placeholder!r} -%}}\n{_IMAGES_TO_TEXT}{steps}{_TEXT_TO_IMAGES}"


_IMAGES_TO_TEXT = r"""{#- Each image becomes a marker in its message's text. -#}
{%- set fw = namespace(messages=[], text='') -%}
{%- for message in messages -%}
    {%- if message.content and message.content is not string -%}
        {%- set fw.text = '' -%}
        {%- for part in message.content if part.text or part.type in ('image', 'image_url') -%}
            {%- set follows_text = not loop.first and loop.previtem.text -%}
            {%- set text = ('\n' if follows_text else '') ~ part.text if part.text else fw_image -%}
            {%- set fw.text = fw.text ~ text -%}
        {%- endfor -%}
        {%- set message = dict(message, content=fw.text) -%}
    {%- endif -%}
    {%- set fw.messages = fw.messages + [message] -%}
{%- endfor -%}
{%- set messages = fw.messages -%}
"""

_TEXT_TO_IMAGES = r"""{#- Each marker becomes an image again. -#}
{%- set fw = namespace(messages=[], parts=[]) -%}
{%- for message in messages -%}
    {%- if message.role != 'assistant' and fw_image in message.content -%}
        {%- set fw.parts = [] -%}
        {%- for text in message.content.split(fw_image) -%}
            {%- set fw.parts = fw.parts + ([] if loop.first else [{'type': 'image'}]) -%}
            {%- set fw.parts = fw.parts + ([{'type': 'text', 'text': text}] if text else []) -%}
        {%- endfor -%}
        {%- set message = dict(message, content=fw.parts) -%}
    {%- endif -%}
    {%- set fw.messages = fw.messages + [message] -%}
{%- endfor -%}
{%- set messages = fw.messages -%}
"""
