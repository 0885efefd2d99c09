"""The main loop of every worker process."""

import asyncio
import os
import pkgutil
import signal
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from freewheel.errors import InputError, RunError
from freewheel.runtime.messages import (
    Call,
    Decoder,
    ExpectPauses,
    Failure,
    Heartbeat,
    Listen,
    Notice,
    Pace,
    Ping,
    Reply,
    Start,
    ToController,
    ToWorker,
    encode,
)
from freewheel.runtime.peers.listener import Peer, PeerListener
from freewheel.runtime.process_tree import kill_group
from freewheel.runtime.service import Callback, Service
from freewheel.runtime.spans import SpanRecorder, activity_of
from freewheel.runtime.ticks import PausableLoop

HEARTBEAT_SECONDS = 0.5
READ_BYTES = 2**18


class Server:
    """Hosts one service, and runs each call to it as a task."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._loop = PausableLoop()
        self._decoder = Decoder()
        self._inbox: deque[tuple[ToWorker, Peer | None]] = deque()
        self._message_arrived = asyncio.Event()
        self._outbox: list[bytes] = []
        self._unflushed_peers: set[Peer] = set()
        self._heartbeat_seconds = HEARTBEAT_SECONDS
        self._peer_calls = 0
        self._peer_replies = 0
        self._send_lock = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._service_class = Service
        self._service = Service()
        self._spans = SpanRecorder()
        self._span_start = time.monotonic()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        self._loop.add_reader(self._connection, self._read)
        try:
            self._loop.run_until_complete(self._fail_on_error(self._main_loop()))
        except BaseException:  # such as SystemExit, which a task lets through
            if not self._service_class.runs_user_code:
                traceback.print_exc()
        self._exit(1)

    async def _main_loop(self) -> None:
        while True:
            if self._service.busy and not self._inbox:
                self._service.work()
                await self._finish_turn(self._service.work)
                continue
            message, peer = await self._next_message()
            if isinstance(message, Call):
                method = getattr(peer.service if peer else self._service, message.method)
                self._spawn(
                    self._run_peer_call(message, method, peer) if peer else self._run_call(message, method)
                )
                if not self._service.runs_user_code and not self._next_call_repeats(message):
                    await self._finish_turn(method)
            elif isinstance(message, Ping):
                self._send_heartbeat()
                self._send(Reply(message.id, None))
            elif isinstance(message, Listen):
                self._listen(message)
            elif isinstance(message, Pace):
                self._heartbeat_seconds = message.seconds
            elif isinstance(message, ExpectPauses):
                self._loop.skip_pauses()
            else:
                await self._start_service(message)

    async def _next_message(self) -> tuple[ToWorker, Peer | None]:
        if not self._inbox:
            self._message_arrived.clear()
            await self._message_arrived.wait()
            self._span_start = time.monotonic()  # idle time belongs to no span
        return self._inbox.popleft()

    def _next_call_repeats(self, call: Call) -> bool:
        """Calls of one method share a turn. A turn for each request would slow a small model by a tenth."""
        following = self._inbox[0][0] if self._inbox else None
        return isinstance(following, Call) and following.method == call.method

    async def _finish_turn(self, method: Callable[..., object]) -> None:
        """Send every reply that `method` has made ready, since the next call may block for a whole step."""
        await asyncio.sleep(0)  # the call's task runs up to its first wait, and new messages are read
        await asyncio.sleep(0)  # the tasks whose futures it resolved return their results
        now = time.monotonic()
        activity = activity_of(method)
        if activity:
            self._spans.add(activity, self._span_start, now)
        self._span_start = now
        self._flush()

    async def _start_service(self, start: Start) -> None:
        self._service_class = pkgutil.resolve_name(start.path)
        if self._service_class.runs_user_code:
            os.setpgid(0, 0)  # so that the processes it starts end with it
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the user's code may fork, and end its children so
            os.register_at_fork(after_in_child=self._connection.close)  # or a child would hide a crash
        for index in start.callbacks:
            start.args[index] = Callback(partial(self._send_notice, index))
        self._service = self._service_class(*start.args, **start.kwargs)
        await self._loop.create_task(self._service.start())  # users' set-up code gets a task of its own
        self._spawn(self._fail_on_error(self._service.monitor(self._spans)))
        self._span_start = time.monotonic()

    def _listen(self, request: Listen) -> None:
        listener = PeerListener(
            request.host, request.key, lambda: Peer(self._service.for_peer(), self._on_peer_call)
        )
        self._spawn(self._fail_on_error(listener.run()))
        self._send(Reply(request.id, listener.port))

    def _on_peer_call(self, peer: Peer, call: Call) -> None:
        self._peer_calls += 1
        self._inbox.append((call, peer))
        self._message_arrived.set()

    async def _run_peer_call(self, call: Call, method: Callable[..., Any], peer: Peer) -> None:
        try:
            result = await method(*call.args, **call.kwargs)
        except Exception as error:
            self._fail(error)
        self._peer_calls -= 1
        if call.id is not None:
            if not self._unflushed_peers:
                self._loop.call_soon(self._flush)
            self._unflushed_peers.add(peer)
            self._peer_replies += 1
            peer.reply(call.id, result)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_call(self, call: Call, method: Callable[..., Any]) -> None:
        self._flush()  # the reply to an earlier call of this turn must not wait for this one
        try:
            pending = method(*call.args, **call.kwargs)
            if isinstance(pending, Future):
                pending.add_done_callback(partial(self._reply_from_thread, call.id))
            else:
                self._reply(call.id, await pending)
        except Exception as error:
            self._fail(error)

    def _reply(self, call_id: int | None, result: object) -> None:
        if call_id is None:
            return
        if self._service.runs_user_code:  # the very next task may block or crash
            self._send(Reply(call_id, result))
            return
        # An engine step finishes many requests. In one write, their next turns join one batch.
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(encode(Reply(call_id, result)))

    def _reply_from_thread(self, call_id: int | None, future: Future[Any]) -> None:
        error = future.exception()
        if isinstance(error, Exception):
            self._fail(error)
        if call_id is not None:
            self._send(Reply(call_id, future.result()))

    def _read(self) -> None:
        try:
            while True:
                data = self._connection.recv(READ_BYTES, socket.MSG_DONTWAIT)
                if not data:
                    self._exit(0)
                for message in self._decoder.feed(data):
                    self._inbox.append((message, None))
                    self._message_arrived.set()
                if len(data) < READ_BYTES:  # spares each call a system call that finds nothing
                    return
        except BlockingIOError:
            pass  # all that has arrived is read
        except ConnectionError:
            self._exit(0)
        except Exception as error:
            self._fail(error)

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(self._heartbeat_seconds)
            if self._service_class.runs_user_code:
                self._loop.call_soon_threadsafe(self._send_heartbeat)
            else:
                self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        progress = self._service.progress + self._peer_replies
        self._send(Heartbeat(self._spans.take(), progress, self._service.costs, self._peer_calls))

    def _send_notice(self, callback: int, /, *args: Any, **kwargs: Any) -> None:
        self._send(Notice(callback, args, kwargs))

    def _send(self, message: ToController) -> None:
        self._write(encode(message))

    def _flush(self) -> None:
        while self._unflushed_peers:
            self._unflushed_peers.pop().flush()
        if self._outbox:
            self._write(b"".join(self._outbox))
            self._outbox.clear()

    def _write(self, data: bytes) -> None:
        try:
            with self._send_lock:
                self._connection.sendall(data)
        except OSError:
            self._exit(0)  # the controller is gone

    async def _fail_on_error(self, coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            await coroutine
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        error = self._service_class.explain(error)
        if not isinstance(error, InputError | RunError):
            traceback.print_exception(error)
            error = RunError(f"{type(error).__name__}: {error}")
        self._send(Failure(error))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        if self._service_class.runs_user_code:
            kill_group(os.getpid())
        os._exit(status)
