"""From a placement to what a cluster has to reserve for it. Workers that share a GPU share a seat."""

from dataclasses import replace

from freewheel.runtime.protocol import ResourceBundle
from freewheel.workers.placement import Placement, WorkerPlacement


def worker_name(role: str, index: int, count: int) -> str:
    return role if count == 1 or (role, index) == ("trainer", 0) else f"{role} {index}"


def seat_workers(placement: Placement) -> tuple[Placement, list[ResourceBundle]]:
    """Each place gets its seat, and numbers its GPUs as that seat will see them."""
    roles = {
        "trainer": placement.trainers,
        "engine": placement.engines,
        "sleeper": placement.sleepers,
        "evaluator": placement.evaluators,
    }
    together: list[set[int]] = []
    for place in (place for places in roles.values() for place in places if place.gpus):
        touched = [each for each in together if each.intersection(place.gpus)]
        together = [each for each in together if each not in touched] + [set(place.gpus).union(*touched)]
    bundles: dict[object, ResourceBundle] = {}

    def sit(role: str, index: int, place: WorkerPlacement) -> WorkerPlacement:
        name, is_trainer = worker_name(role, index, len(roles[role])), role == "trainer"
        if place.gpus:
            gpus = sorted(next(each for each in together if place.gpus[0] in each))
            # One core for each GPU: more would keep environments' workers off the nodes.
            bundle = bundles.setdefault(
                gpus[0], ResourceBundle(name, len(gpus), len(gpus), packed=is_trainer)
            )
            own = tuple(map(gpus.index, place.gpus))
            return replace(place, device=f"cuda:{own[0]}", gpus=own, bundle=bundle.name)
        if role in ("sleeper", "evaluator") and "trainer" in bundles:  # they are idle most of the time
            return replace(place, bundle=worker_name("trainer", index % len(roles["trainer"]), 2))
        bundles[name] = ResourceBundle(name, place.threads, packed=is_trainer)
        return replace(place, bundle=name)

    trainers, engines, sleepers, evaluators = (
        [sit(role, index, place) for index, place in enumerate(places)] for role, places in roles.items()
    )
    seated = replace(placement, trainers=trainers, engines=engines, sleepers=sleepers, evaluators=evaluators)
    # Other work may be running on a node's spare cores.
    return replace(seated, threads_alone=seated.trainer.threads), list(bundles.values())
