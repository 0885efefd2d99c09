"""Posts events to a URL. Nothing that the other end does can hold up or harm a run."""

import asyncio
import html
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from freewheel.monitoring.health.history import Row

SENT_KINDS = (
    "alert",
    "collapse",
    "rollback",
    "stall",
    "restart",
    "source_paused",
    "finished",
    "stopped",
    "failed",
)
ATTEMPTS, ATTEMPT_SECONDS, LAST_SECONDS = 3, 10.0, 5.0
MAX_WAITING = 100


class Webhook:
    """Use it with `async with`. `on_failure` hears when deliveries begin to fail."""

    def __init__(self, url: str, run: str, on_failure: Callable[[str], None]) -> None:
        self._url, self._run, self._on_failure = url, run, on_failure
        self._waiting: asyncio.Queue[Row] = asyncio.Queue(MAX_WAITING)

    async def __aenter__(self) -> "Webhook":
        self._sender = asyncio.create_task(self._deliver())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await asyncio.wait_for(self._waiting.join(), LAST_SECONDS)
        except TimeoutError:
            self._on_failure("The webhook was too slow to be told of the run's last events.")
        finally:
            self._sender.cancel()
            await asyncio.wait([self._sender])

    def send(self, event: Row) -> None:
        if event["kind"] in SENT_KINDS:
            # Slack shows `text`, and would take a model's <!channel> for a mention.
            text = html.escape(f"{self._run}, step {event['step']}: {event['message']}", quote=False)
            with suppress(asyncio.QueueFull):  # then it is failing, and that has been said
                self._waiting.put_nowait({"text": text, "run": self._run} | event)

    async def _deliver(self) -> None:
        import httpx2  # slow to import

        is_failing = False
        async with httpx2.AsyncClient() as client:
            while True:
                body, problem = await self._waiting.get(), None
                for attempt in range(ATTEMPTS):
                    await asyncio.sleep(attempt)
                    try:
                        async with asyncio.timeout(ATTEMPT_SECONDS):
                            response = await client.post(self._url, json=body)
                        problem = None if response.is_success else f"answered HTTP {response.status_code}"
                    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError) as error:
                        problem = f"could not be reached ({type(error).__name__})"
                    if problem is None:
                        break
                if problem and not is_failing:
                    # Only the host is named, since the rest of such a URL is often a secret.
                    self._on_failure(
                        f"The webhook at {urlsplit(self._url).hostname} {problem}. The run goes on."
                    )
                is_failing = problem is not None
                self._waiting.task_done()
