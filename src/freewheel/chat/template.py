"""Renders conversations as text with a model's own chat template."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from freewheel.chat import template_steps as steps
from freewheel.chat.call_formats import FORMATS
from freewheel.chat.hermes import format_turn
from freewheel.chat.messages import call_arguments
from freewheel.chat.reply import THINK_OPEN, Schemas, parse_reply
from freewheel.chat.vocabulary import Vocabulary
from freewheel.config.sections.model import BUILT_IN_FORMAT
from freewheel.errors import InputError
from freewheel.records import Message

SAID = "said7f3a"
USER: Message = {"role": "user", "content": "question"}
ANSWER: Message = {"role": "assistant", "content": SAID}
PROBE = {"name": "probe", "arguments": {"depth": 1}}
PROBE_TURN: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probe7f3a", "type": "function", "function": PROBE}],
}
PROBE_RESULT: Message = {"role": "tool", "tool_call_id": "probe7f3a", "content": "seabed"}
PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "sounding",
        "parameters": {
            "type": "object",
            "properties": {"depth": {"$ref": "#/$defs/Depth"}},
            "$defs": {"Depth": {"type": "integer", "description": "fathoms"}},
        },
    },
}
# Some templates take tools only under keys of their own, which no probe would find.
_READS_TOOLS = re.compile(r"""tool_calls|function_calls|['"]tools['"]""")
_EXPORT_VARIABLES: dict[str, Any] = {"tool_schemas": True, "keep_tool_results": None}
"""An export's template has defaults for these. Here each source applies its own settings."""


class Template:
    """The published template, with the steps around it that training needs."""

    def __init__(
        self,
        source: str,
        variables: dict[str, Any],
        vocabulary: Vocabulary,
        tool_format: str = "auto",
        *,
        tool_use: str | None = None,
        name: str = "the model",
    ) -> None:
        self._variables = _EXPORT_VARIABLES | variables
        self._vocabulary = vocabulary
        self._name = name
        self._source = steps.by_use_of_tools(source, tool_use) if tool_use else source
        if SAID not in self._apply([USER, ANSWER]):
            raise ValueError("it leaves out a message whose content is plain text")
        own = self._own_format()
        knows_tools = own or self._probe(self._shows_schemas) or _READS_TOOLS.search(self._source)
        self.refuses_tools = bool(tool_format == "auto" and knows_tools and not own)
        """Whether the template has a format for calls that can't be read."""
        self.spells_out_tools = (
            tool_format == BUILT_IN_FORMAT
            or (tool_format == "hermes" and own != "hermes")
            or (tool_format == "auto" and not knows_tools)
        )
        """Whether tools are in the built-in format."""
        self.tool_format = tool_format if tool_format in FORMATS else own or "hermes"
        if self.spells_out_tools:
            self.tool_format = "hermes"
            self._source = source
        elif tool_format != "auto" and not self._probe(self._shows_tools):
            raise ValueError(
                f'it shows no tools, so model.tool_format can\'t be "{tool_format}". Leave the key out'
            )
        self.knows_reasoning = "think>" in self._source
        """To any other template, a `<think>` block is part of a turn's text."""
        self.can_turn_thinking_off = self.knows_reasoning and "enable_thinking" in self._source
        self._add_steps()

    def render(self, messages: Sequence[Message], schemas: Schemas = (), *, prompt: bool = True) -> str:
        """The conversation's text, escaped for `Vocabulary.encode`. `prompt` opens the next turn."""
        if self.refuses_tools and (schemas or any(map(_involves_tools, messages))):
            raise self.refusal()
        prepared = [self._escape(message) for message in messages]
        return self._apply(prepared, self._escape_json(list(schemas)), prompt)

    def refusal(self) -> InputError:
        """For a caller with tools, if `refuses_tools`."""
        return InputError(
            f"The chat template of {self._name} has a format of its own for tool calls, which Freewheel "
            f"can't read or write. It knows {', '.join(FORMATS)}. To teach the model another format than "
            f'its own, set model.tool_format = "{BUILT_IN_FORMAT}".'
        )

    def turn_text(self, message: Message) -> str:
        """An assistant message's text and calls as the model would write them, escaped for `encode`."""
        if self.refuses_tools and _involves_tools(message):
            raise self.refusal()
        if self.tool_format == "hermes" or not message.get("tool_calls"):
            return self._vocabulary.escape(format_turn(message), special_only=True)
        return self._own_turn_text(self._escape({key: message[key] for key in PROBE_TURN}))

    def for_export(
        self, options: dict[str, Any], *, shows_schemas: bool, keep_results: int | None, varies: bool = False
    ) -> str:
        """A template that gives these prompts to a caller who passes only messages and tools.

        With `varies`, a caller can always choose the other two settings, as variables of the template.
        """
        hiding = steps.HIDE_SCHEMAS if varies or not shows_schemas else ""
        hiding += steps.HIDE_OLD_RESULTS if varies or keep_results is not None else ""
        source = steps.before(hiding, self._source)
        values = {"tool_schemas": shows_schemas, "keep_tool_results": keep_results} | options
        used = [name for name in values if name.isidentifier() and name in source]
        return steps.before("".join(steps.setting(name, values[name]) for name in used), source)

    def _add_steps(self) -> None:
        first = ""
        if self.spells_out_tools:
            first += steps.BUILT_IN_TOOLS
        elif not self.refuses_tools and not self._probe(self._shows_definitions):
            first += steps.INLINE_DEFINITIONS
        if not self._probe(lambda: "rules" in self._apply([{"role": "system", "content": "rules"}, USER])):
            first += steps.FOLD_SYSTEM_MESSAGE
        self._source = steps.before(first and steps.JOIN_TEXT_PARTS + first, self._source)
        if dropped := self._dropped_opening():
            self._source = steps.keeping_opening(self._source, *dropped)

    def _dropped_opening(self) -> tuple[str, str] | None:
        """A turn's header, and what follows it only in a prompt, as Qwen3's empty `<think>` block does."""
        question = self._apply([USER])
        prompt = self._apply([USER], prompt=True)
        history = self._apply([USER, ANSWER, USER], prompt=True).partition(SAID)[0]
        if not (prompt.startswith(history) and history.startswith(question)):
            return None
        header = history.removeprefix(question)
        opening = prompt.removeprefix(history)
        is_marked = any(marker in header for marker in self._vocabulary.special)
        if is_marked and opening and not opening.rstrip().endswith(THINK_OPEN):
            return header, opening
        return None

    def _own_turn_text(self, message: Message) -> str:
        before, _, after = self._apply([USER, ANSWER]).partition(SAID)
        return self._apply([USER, message]).removeprefix(before).removesuffix(after).strip()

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

    def _own_format(self) -> str | None:
        if not self._probe(self._shows_tools):
            return None
        return next((name for name in FORMATS if self._probe(partial(self._writes, name))), None)

    def _shows_schemas(self) -> bool:
        return "sounding" in self._apply([USER], [PROBE_SCHEMA])

    def _shows_definitions(self) -> bool:
        return "fathoms" in self._apply([USER], [PROBE_SCHEMA])

    def _shows_tools(self) -> bool:
        """Schemas, calls and results."""
        conversation = self._apply([USER, PROBE_TURN, PROBE_RESULT], [PROBE_SCHEMA])
        shows_calls = "depth" in self._apply([USER, PROBE_TURN])
        return shows_calls and "sounding" in conversation and "seabed" in conversation

    def _writes(self, tool_format: str) -> bool:
        calls = parse_reply(self._own_turn_text(PROBE_TURN), FORMATS[tool_format]).calls
        return PROBE in [{"name": call.name, "arguments": call.arguments} for call in calls]

    @staticmethod
    def _probe(test: Callable[[], bool]) -> bool:
        """A template that lacks a feature either ignores it or raises."""
        try:
            return test()
        except (TemplateError, TypeError):
            return False


def _involves_tools(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))
