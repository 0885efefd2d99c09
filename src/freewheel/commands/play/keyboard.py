"""Turns and messages that a person types."""

import ast
import asyncio
import json
import os
import re
import signal
import termios
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from freewheel.chat.formats.hermes import format_call
from freewheel.commands.play.observer import Observer
from freewheel.errors import RunError
from freewheel.rollout.scripted import NextTurn, Script, ScriptContext
from freewheel.terminal import printable

_CALL = re.compile(r"\s*([\w.-]+)(\(.*)", re.DOTALL)


def typed_turns(observer: Observer) -> Script:
    """The script of a person who plays the assistant."""

    def script(context: ScriptContext) -> NextTurn:
        turns_taken = 0

        async def next_turn(result: Any) -> str | None:
            nonlocal turns_taken
            if not turns_taken:
                observer.on_hint(_instructions(context.schemas))
            turn = await _read_turn(context.schemas, observer)
            if turn is None and not turns_taken:
                raise RunError("The input ended before the first turn.")
            turns_taken += 1
            return turn

        return next_turn

    return script


async def read_entry(role: str) -> str | None:
    """A line, and the next one too if it ends in a backslash. None at the end of the input."""
    lines = []
    try:
        with _interruptible():
            lines.append(_read_line(f"{role}> "))
            while lines[-1].endswith("\\"):
                lines[-1] = lines[-1].removesuffix("\\")
                lines.append(_read_line("... "))
    except EOFError:
        print()
    except KeyboardInterrupt:
        raise asyncio.CancelledError from None  # so that the episode closes, as after any other Ctrl-C
    return "\n".join(lines).encode(errors="replace").decode() if lines else None


def as_turn_text(entry: str, schemas: Sequence[dict[str, Any]]) -> str:
    """Each line that calls a tool as Python would becomes a call. Raises ValueError if one is malformed."""
    parameters = {schema["function"]["name"]: _parameter_names(schema) for schema in schemas}
    parts = []
    for line in entry.split("\n"):
        call = _CALL.fullmatch(line)
        if call and call[1] in parameters:
            parts.append(format_call(call[1], _read_arguments(call[2], parameters[call[1]])))
        else:
            parts.append(line)
    return "\n".join(parts)


@contextmanager
def terminal_restored() -> Iterator[None]:
    """A debugger that is stopped at its prompt, on the environment's thread, would leave the echo off."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have been closed
            if modes and termios.tcgetattr(0) != modes:  # setting them would stop a background job
                termios.tcsetattr(0, termios.TCSANOW, modes)


def _read_line(prompt: str) -> str:
    if os.isatty(0):
        import readline  # noqa: F401  # importing it gives `input` editing keys, a history and long lines

        return input(prompt)
    line = input(prompt)
    print(printable(line))  # as a terminal would have
    return line


async def _read_turn(schemas: Sequence[dict[str, Any]], observer: Observer) -> str | None:
    while True:
        entry = await read_entry("assistant")
        if entry is None:
            return None
        try:
            return as_turn_text(entry, schemas)
        except ValueError as mistake:
            observer.on_warning(f"That call can't be read, so nothing was sent: {mistake}.")


def _read_arguments(text: str, names: list[str]) -> dict[str, Any]:
    try:
        call = ast.parse(f"tool{text}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        values = [ast.literal_eval(argument) for argument in call.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        json.dumps([values, keywords], allow_nan=False)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError("write each argument as a Python literal, with text in quotes") from None
    if len(values) > len(names):
        raise ValueError(f"the tool has only {len(names)} parameters")
    arguments = dict(zip(names, values, strict=False))
    for name, value in keywords.items():
        if name is None or name in arguments:
            raise ValueError("give each argument once, by position or by name")
        arguments[name] = value
    return arguments


def _parameter_names(schema: dict[str, Any]) -> list[str]:
    parameters = schema["function"].get("parameters") or {}
    return list(parameters.get("properties") or ())


def _instructions(schemas: Sequence[dict[str, Any]]) -> str:
    usage = "You are the assistant. Type a turn"
    if schemas:
        arguments = ", ".join(f"{name}=..." for name in _parameter_names(schemas[0]))
        usage += f", or call a tool as in {schemas[0]['function']['name']}({arguments})"
    return f"{usage}. End a line with \\ to go on in the next. Ctrl-D ends the episode."


@contextmanager
def _interruptible() -> Iterator[None]:
    """`input` holds the event loop, which so can't act on a signal. A thread would outlive the episode."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
