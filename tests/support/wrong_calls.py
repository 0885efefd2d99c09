"""Calls between processes, for mypy to read. A comment names the error that its line must get."""

from pathlib import Path

from freewheel.records import Snapshot
from freewheel.runtime.group import ClientGroup
from freewheel.runtime.protocol import Runtime
from freewheel.runtime.ray.actor import RayActor
from freewheel.runtime.ray.actor_client import ActorClient
from freewheel.runtime.service import Service, ServiceType
from freewheel.runtime.worker import Client
from freewheel.weight_sync.protocol import WeightReceiverApi, WeightSenderApi

RECEIVER: ServiceType[[Path], WeightReceiverApi] = ServiceType("nowhere:Receiver")


async def call_one_worker(engine: Client[WeightReceiverApi], snapshot: Snapshot) -> str:
    await engine.call(WeightReceiverApi.load, snapshot)
    await engine.call(WeightReceiverApi.laod, snapshot)  # attr-defined
    await engine.call(WeightReceiverApi.load, snapshot.path)  # arg-type
    await engine.call(WeightReceiverApi.load)  # call-arg
    await engine.call(WeightSenderApi.write_snapshot, snapshot)  # arg-type
    engine.tell(WeightReceiverApi.cancel, 7)
    engine.tell(WeightReceiverApi.cancel, "7")  # arg-type
    return await engine.call(WeightReceiverApi.broadcast_ranks)  # arg-type


async def call_all_ranks(trainer: ClientGroup[WeightSenderApi]) -> None:
    await trainer.call(WeightSenderApi.broadcast, 3, engines=["engine"])
    await trainer.call(WeightSenderApi.broadcast, 3, engines=[0])  # list-item


async def call_a_ray_actor(actor: ActorClient) -> None:
    await actor.call(RayActor.stop, 1234)
    await actor.call(RayActor.stpo, 1234)  # attr-defined
    await actor.call(RayActor.stop, "engine")  # arg-type


async def start_a_worker(runtime: Runtime) -> None:
    await runtime.start("engine", RECEIVER(Path("model")))
    await runtime.start("engine", RECEIVER("model"))  # arg-type


@RECEIVER.implementation  # arg-type
class LacksTheMethods(Service):
    """It has the constructor that `RECEIVER` asks for, and none of the calls."""

    def __init__(self, model: Path) -> None: ...
