"""How to declare what a worker hosts, so that mypy checks every call to it.

A service has three parts. The controller imports only the first two, so the third may import torch.

    class CounterApi(Protocol):
        async def add(self, amount: int) -> int: ...

    COUNTER: ServiceType[[int], CounterApi] = ServiceType("counting:CounterService")

    @COUNTER.implementation
    class CounterService(Service, CounterApi):
        def __init__(self, first: int) -> None: ...
        async def add(self, amount: int) -> int: ...

The controller starts it and calls it like this:

    counter = await runtime.start("counter", COUNTER(10))
    total = await counter.call(CounterApi.add, 5)
"""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar

from freewheel.runtime.spans import SpanRecorder

Api = TypeVar("Api")
Api_co = TypeVar("Api_co", covariant=True)
Params = ParamSpec("Params")
Result = TypeVar("Result")

Method: TypeAlias = Callable[Concatenate[Api, Params], Awaitable[Result] | Future[Result]]
"""A method of a service's protocol, such as `CounterApi.add`.

It is `async`, or it returns the Future of another thread. The second kind is answered even while a later call
blocks the worker.
"""


class PeerService(Protocol):
    """What one other worker may call. Its calls take their turns among the controller's."""

    async def close(self) -> None:
        """The peer has gone. This is its last call."""


class Service:
    """The base of what a worker hosts. Its members are for the server loop, not for the controller.

    Calls begin in the order in which they were made. A method may block, and later calls then wait for it.
    An exception from any method ends the worker, because its state is then unknown.
    """

    runs_user_code: ClassVar[bool] = False
    """If true, the worker leads a process group, and its heartbeat stops while its event loop is blocked."""

    @property
    def busy(self) -> bool:
        """While this is true, `work` is called whenever no call is waiting."""
        return False

    @property
    def progress(self) -> int:
        """A number that changes as a long call advances. It is read from another thread."""
        return 0

    @property
    def costs(self) -> dict[str, float]:
        """Sent with each heartbeat, from another thread."""
        return {}

    async def start(self) -> None:
        """Finish setting up. No call begins before this returns."""

    async def monitor(self, spans: SpanRecorder) -> None:
        """Runs beside the calls once `start` has returned."""

    def work(self) -> None:
        """Do one short step of the work that makes it `busy`."""
        raise NotImplementedError

    def for_peer(self) -> PeerService:
        """Called for each worker that connects, once the controller has had this one listen."""
        raise NotImplementedError

    @classmethod
    def explain(cls, error: Exception) -> Exception:
        """The error to report in place of one that is about to end the worker."""
        return error


@dataclass(frozen=True)
class ServiceSpec(Generic[Api_co]):
    """A service's class with its constructor's arguments: all that a runtime needs to start it."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ServiceType(Generic[Params, Api]):
    """Stands for a service's class in a process that must not import it."""

    def __init__(self, path: str) -> None:
        """`path` is `module:Class`."""
        self.path = path
        self.module = path.partition(":")[0]

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> ServiceSpec[Api]:
        return ServiceSpec(self.path, args, kwargs)

    def implementation(self, service: Callable[Params, Api]) -> Callable[Params, Api]:
        """Decorates the class, so that mypy checks its constructor and its methods against this type."""
        return service


@dataclass(frozen=True)
class Callback(Generic[Params]):
    """Lets a service notify the controller. Give it as a positional argument of the service's constructor.

    The service may call it from any thread. The notice has left the worker when the call returns, so it
    arrives even if the worker then crashes. `function` runs in the controller.
    """

    function: Callable[Params, None]

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> None:
        self.function(*args, **kwargs)
