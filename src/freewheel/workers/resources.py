"""From a placement to what a cluster has to reserve for it. Workers that share a GPU share a bundle."""

from collections.abc import Iterable
from dataclasses import replace

from freewheel.runtime.protocol import ResourceBundle
from freewheel.workers.placement import Placement, WorkerPlacement

IDLE_ROLES = ("colocated server", "evaluator")
"""These workers are idle most of the time, so on CPUs they share the trainer's cores."""


def worker_name(role: str, index: int, count: int) -> str:
    if count == 1 or (role == "trainer" and index == 0):
        return role
    return f"{role} {index}"


def assign_bundles(placement: Placement) -> tuple[Placement, list[ResourceBundle]]:
    """Gives each worker its bundle, and numbers its GPUs as that bundle will see them."""
    gpu_sets = _gpus_used_together(
        [*placement.trainers, *placement.engines, *placement.colocated_servers, *placement.evaluators]
    )
    bundles: dict[int | str, ResourceBundle] = {}
    """By their first GPU, or by name if they have none."""

    def assign(role: str, index: int, count: int, place: WorkerPlacement) -> WorkerPlacement:
        name = worker_name(role, index, count)
        is_trainer = role == "trainer"
        if place.gpus:
            gpus = sorted(next(gpu_set for gpu_set in gpu_sets if place.gpus[0] in gpu_set))
            # One core for each GPU: more would keep environments' workers off the nodes.
            bundle = bundles.setdefault(
                gpus[0], ResourceBundle(name, len(gpus), len(gpus), packed=is_trainer)
            )
            local_gpus = tuple(map(gpus.index, place.gpus))
            return replace(place, device=f"cuda:{local_gpus[0]}", gpus=local_gpus, bundle=bundle.name)
        if role in IDLE_ROLES and "trainer" in bundles:
            ranks = len(placement.trainers)
            return replace(place, bundle=worker_name("trainer", index % ranks, ranks))
        bundles[name] = ResourceBundle(name, place.threads, packed=is_trainer)
        return replace(place, bundle=name)

    def assign_all(role: str, places: list[WorkerPlacement]) -> list[WorkerPlacement]:
        return [assign(role, index, len(places), place) for index, place in enumerate(places)]

    assigned = replace(
        placement,
        trainers=assign_all("trainer", placement.trainers),
        engines=assign_all("engine", placement.engines),
        colocated_servers=assign_all("colocated server", placement.colocated_servers),
        evaluators=assign_all("evaluator", placement.evaluators),
        threads_alone=placement.trainer.threads,  # other work may be running on a node's spare cores
    )
    return assigned, list(bundles.values())


def _gpus_used_together(places: Iterable[WorkerPlacement]) -> list[set[int]]:
    """The smallest sets of GPUs such that no worker uses two sets."""
    gpu_sets: list[set[int]] = []
    for place in places:
        if place.gpus:
            overlapping = [gpu_set for gpu_set in gpu_sets if gpu_set.intersection(place.gpus)]
            gpu_sets = [gpu_set for gpu_set in gpu_sets if gpu_set not in overlapping]
            gpu_sets.append(set(place.gpus).union(*overlapping))
    return gpu_sets
