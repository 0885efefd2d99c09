"""Renders conversations as text with a model's own chat template."""

from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from freewheel.chat.hermes import parse_reply
from freewheel.chat.messages import call_arguments
from freewheel.chat.tool_format import fold_system_message, spell_out_tools
from freewheel.chat.vocabulary import Vocabulary
from freewheel.records import Message

Schemas = Sequence[dict[str, Any]]
_USER: Message = {"role": "user", "content": "question"}


class Template:
    def __init__(self, source: str, variables: dict[str, Any], vocabulary: Vocabulary) -> None:
        self._source, self._variables, self._vocabulary = source, variables, vocabulary
        self.speaks_hermes = self._probe(self._renders_hermes_calls)
        """If false, tools are spelt out in the built-in format."""
        self._has_system_role = self._probe(
            lambda: "rules" in self._apply([{"role": "system", "content": "rules"}, _USER])
        )

    def render(self, messages: Sequence[Message], schemas: Schemas = (), *, prompt: bool = True) -> str:
        """The conversation's text, escaped for `Vocabulary.encode`. `prompt` opens the next turn."""
        prepared = [self._escape(message) for message in messages]
        schemas = self._escape_json(list(schemas))
        if not self.speaks_hermes:
            prepared, schemas = spell_out_tools(prepared, schemas), ()
        if not self._has_system_role:
            prepared = fold_system_message(prepared)
        return self._apply(prepared, schemas, prompt)

    def _apply(self, messages: list[Message], schemas: Schemas = (), prompt: bool = False) -> str:
        rendered: Any = render_jinja_template(
            [messages],
            tools=list(schemas) or None,
            chat_template=self._source,
            add_generation_prompt=prompt,
            **self._variables,
        )
        return str(rendered[0][0])

    def _escape(self, message: Message) -> Message:
        escaped = {key: self._escape_json(value) for key, value in message.items() if key != "tool_calls"}
        if message["role"] == "assistant":
            escaped["content"] = self._vocabulary.escape(message["content"], special_only=True)
        if calls := message.get("tool_calls"):
            escaped["tool_calls"] = self._escape_json(
                [
                    call | {"function": {"name": call["function"]["name"], "arguments": call_arguments(call)}}
                    for call in calls
                ]
            )
        return escaped

    def _escape_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._vocabulary.escape(value)
        if isinstance(value, dict):
            return {self._escape_json(key): self._escape_json(item) for key, item in value.items()}
        return [self._escape_json(item) for item in value] if isinstance(value, list) else value

    def _renders_hermes_calls(self) -> bool:
        function = {"name": "probe", "arguments": {"depth": 1}}
        schema = {
            "name": "probe",
            "description": "sounding",
            "parameters": {"type": "object", "properties": {}},
        }
        text = self._apply(
            [
                _USER,
                {
                    "role": "assistant",
                    "content": "",
                    "tool_calls": [{"type": "function", "function": function}],
                },
                {"role": "tool", "content": "seabed"},
            ],
            [{"type": "function", "function": schema}],
        )
        calls = [{"name": call.name, "arguments": call.arguments} for call in parse_reply(text).calls]
        return function in calls and "sounding" in text and "seabed" in text

    @staticmethod
    def _probe(test: Callable[[], bool]) -> bool:
        """A template that lacks a feature either ignores it or raises."""
        try:
            return test()
        except (TemplateError, TypeError):
            return False
