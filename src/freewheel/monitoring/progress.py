"""Shows a run's progress: a live bar on a terminal, plain lines anywhere else."""

import os
import shlex
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from freewheel.terminal import printable

RATE_STEPS = 20
SILENT_EVENTS = ("workers", "failed")
EVENT_STYLES = {"finished": "", "resumed": "", "replayed": "", "alert_cleared": "", "collapse": "bold red"}


class _Console(Console):
    """A console whose reader may go away."""

    def on_broken_pipe(self) -> None:
        """rich would end the process."""
        self.quiet = True


class Progress:
    """All that a long command prints. Text from models and tools is escaped, and no write can fail."""

    def __init__(self, steps: int, *, stderr: bool = False) -> None:
        self._steps = steps
        self._console = _Console(stderr=stderr, highlight=False)
        self._live = Live(
            console=self._console,
            transient=True,
            refresh_per_second=4,
            # What is printed to the same terminal goes above the bar. What goes to a file stays there.
            redirect_stdout=os.isatty(1),
            redirect_stderr=os.isatty(2),
        )
        self._step_seconds: deque[float] = deque(maxlen=RATE_STEPS)
        self._validation: dict[str, float] = {}
        self._warm_start_began = time.monotonic()

    def __enter__(self) -> "Progress":
        if self._console.is_terminal:
            self._live.start()
            self.status("starting the workers")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):  # the terminal may have been closed
            self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        with suppress(OSError, ValueError):  # a caller may have put a file of its own in place of stdout
            self._console.print(Text(printable(text), style), soft_wrap=True)

    def status(self, text: str) -> None:
        self._show(text, 0, None, logged=False)

    def on_folder(self, folder: Path) -> None:
        self.say(f"Watch it with: freewheel dashboard {shlex.quote(str(folder))}")

    def on_warm_start(self, step: int, steps: int, loss: float) -> None:
        if step == 1:
            self._warm_start_began = time.monotonic()
        left = (time.monotonic() - self._warm_start_began) / max(1, step - 1) * (steps - step)
        line = f"warm start {step}/{steps}  {_duration(left)} left  loss {loss:.4f}"
        self._show(line, step, steps, logged=step % max(1, steps // 10) == 0)

    def on_count(self, line: str, done: int, total: int, *, is_overdue: bool = False) -> None:
        self._show(line, done, total, logged=is_overdue or done % max(1, total // 20) == 0)

    def on_metrics(self, row: dict[str, Any]) -> None:
        step = row["step"]
        for key, reward in row.items():
            match key.split("/"):
                case ["eval", name, "reward"]:
                    self._validation[name] = reward
                    self.say(f"eval {name} at step {step}: reward {reward:.3f}", "bold")
        if "time/step" not in row:
            return
        self._step_seconds.append(row["time/step"])
        left = sum(self._step_seconds) / len(self._step_seconds) * (self._steps - step)
        parts = [f"step {step}/{self._steps}", f"{_duration(left)} left"]
        if "train/reward" in row:
            parts.append(f"reward {row['train/reward']:.3f}")
        parts += [f"{name} {reward:.3f}" for name, reward in self._validation.items()]
        parts += [f"staleness {row['train/staleness_max']}", f"{row['engine/tokens_per_second']:,.0f} tok/s"]
        self._show("  ".join(parts), step, self._steps, logged=True)

    def on_event(self, row: dict[str, Any]) -> None:
        # A failure reaches the user as the command's error.
        if row["kind"] not in SILENT_EVENTS:
            self.say(row["message"], EVENT_STYLES.get(row["kind"], "yellow"))
        for example in row.get("examples", ()):
            self.say(
                f"  episode {example['id']}, reward {example['reward']}: {' '.join(example['text'].split())}",
                "dim",
            )

    def on_summary(self, summary: dict[str, Any]) -> None:
        if "workers" in summary:
            busy = ", ".join(f"{name} {shares['busy']:.0%}" for name, shares in summary["workers"].items())
            bottleneck = summary["bottleneck"]
            self.say(f"Busy: {busy}. Bottleneck: {bottleneck['name']}. {bottleneck['advice']}")

    def on_export_advice(self, advice: dict[str, Any] | None) -> None:
        if advice is None:
            self.say("The run has no healthy checkpoint to export.", "bold")
        else:
            self.say(f"{advice['reason']} To export step {advice['step']}:\n  {advice['command']}", "bold")

    def _show(self, line: str, done: int, total: int | None, *, logged: bool) -> None:
        if self._live.is_started:
            bar = ProgressBar(total, done, width=60)
            self._live.update(Group(Text(line, overflow="fold"), bar))
        elif logged:
            self.say(line)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
