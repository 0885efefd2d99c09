"""TensorBoard's event files, written with its own library and without torch."""

import json
import textwrap
import time
from pathlib import Path
from typing import Any

from freewheel.extras import import_extra


class TensorBoard:
    """A `Tracker` that writes event files into the run folder."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._events = _import("compat.proto.event_pb2")
        self._summaries = _import("compat.proto.summary_pb2")
        self._tensors = _import("util.tensor_util")
        writers = _import("summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(str(folder))
        self._write_text(
            0, "recipe", "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
        )

    def metrics(self, step: int, seconds: float, values: dict[str, float]) -> None:
        self._write(step, [{"tag": key, "simple_value": value} for key, value in values.items()])

    def event(self, step: int, kind: str, message: str) -> None:
        self._write_text(step, f"events/{kind}", message)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _write_text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown, in which only an indented block stays as it was written.
        tensor = self._tensors.make_tensor_proto(textwrap.indent(text, "    "))
        self._write(
            step, [{"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}]
        )

    def _write(self, step: int, values: list[dict[str, Any]]) -> None:
        summary = self._summaries.Summary(value=values)
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, summary=summary))


def _import(module: str) -> Any:
    return import_extra(f"tensorboard.{module}", "tensorboard", "trackers.tensorboard")
