"""Jinja that several formats put before their family's template, to give it messages that it can write."""


def for_calling_turns(purpose: str, body: str) -> str:
    """Rewrites each message that has calls.

    `body` gets `message`, its `text`, its `reasoning` and its `other_keys`. It sets `turns`, the messages
    that take its place.
    """
    return (
        f"{{#- {purpose} -#}}\n"
        + r"""{%- set fw = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set text = message.content or '' -%}
    {%- set reasoning = message.reasoning_content or message.reasoning or message.thinking or '' -%}
    {%- set other_keys = dict(message | items | rejectattr('0', 'eq', 'tool_calls')) -%}
    {%- set turns = [other_keys] -%}
    {%- if message.tool_calls -%}
        {%- set text = text if text is string else text | map(attribute='text') | select | join('\n') -%}
"""
        + body
        + r"""    {%- endif -%}
    {%- set fw.messages = fw.messages + turns -%}
{%- endfor -%}
{%- set messages = fw.messages -%}
"""
    )


def list_tools(example: str) -> str:
    """Appends the schemas and an example of a call to the system message, whose content must be text."""
    how_to_call = f"\n\nTo call one, write:\n{example}"
    return (
        r"""{%- if tools -%}
    {%- set fw = namespace(messages=messages, text='You can call these tools:') -%}
    {%- for tool in tools -%}
        {%- set fw.text = fw.text ~ '\n' ~ tool.get('function', tool) | tojson -%}
    {%- endfor -%}
    {%- set fw.text = fw.text ~ """
        + repr(how_to_call)
        + r""" -%}
    {%- if fw.messages[0].role == 'system' -%}
        {%- set fw.text = fw.messages[0].content ~ '\n\n' ~ fw.text -%}
        {%- set fw.messages = fw.messages[1:] -%}
    {%- endif -%}
    {%- set messages = [{'role': 'system', 'content': fw.text}] + fw.messages -%}
{%- endif -%}
{%- set tools = none -%}
"""
    )
