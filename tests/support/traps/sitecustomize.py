"""Holds a run's processes at chosen points, so that a test can kill one in the middle of an operation.

Python imports this at start-up when its folder is on PYTHONPATH. To arm a trap, create `<point>.armed` in
$TRAPS. The first process to get there renames it to `<point>.sprung`, and waits until that is deleted.
"""

import os
import sys
import threading
import time
from importlib.machinery import PathFinder
from pathlib import Path


def hold(point, first=lambda: None):
    armed = Path(os.environ["TRAPS"]) / f"{point}.armed"
    try:
        sprung = armed.rename(armed.with_suffix(".sprung"))
    except FileNotFoundError:
        return False
    first()
    while sprung.exists():
        time.sleep(0.01)
    return True


def before(owner, method, action):
    """Have each call of the method run `action` first."""
    original = getattr(owner, method)

    def trapped(*args, **options):
        action(*args)
        return original(*args, **options)

    setattr(owner, method, trapped)


def trap_syncs(module):
    def spoil(files, path, revision):
        for view in files._map(path)[:-1:2]:
            view.fill_(float("nan"))

    before(module.FlatFiles, "write", lambda *args: hold("sync-write", lambda: spoil(*args)))
    before(module.FlatFiles, "read", lambda *_: hold("sync-read"))


def trap_collectives(module):
    before(module, "try_collectives", lambda _, axis: hold(f"collective-{axis}"))


def trap_engine_loads(module):
    """Plants a bug: an engine reports the right step, but reads no weights."""
    if (Path(os.environ["TRAPS"]) / "unread-weights.armed").exists():
        module.EngineService._read_weights = lambda _, snapshot: snapshot.revision


def trap_broadcasts(module):
    """Both hold with one bucket through and the others still to come."""

    def second_of(point):
        def count(owner, *_):
            owner.calls = getattr(owner, "calls", 0) + 1
            return owner.calls > 1 and hold(point)

        return count

    before(module._Link, "send", second_of("broadcast-send"))
    hold_receiver = second_of("broadcast-receive")
    before(module.TorchGroup, "broadcast", lambda *args: is_main() and hold_receiver(*args))


def is_main():
    return threading.current_thread() is threading.main_thread()


def trap_checkpoint_writing(module):
    before(module, "save_file", lambda *_: hold("checkpoint-write"))  # the model is there, the optimiser not


def trap_checkpoint_sealing(module):
    before(module, "fsync", lambda *_: hold("checkpoint-seal"))


def trap_steps(module):
    before(module.Optimizer, "step", lambda *_: hold("step"))


def trap_admission(module):
    """Plants a bug: the scheduler stops admitting episodes."""

    def forget(scheduler, version):
        if hold("deadlock"):
            scheduler._admit = lambda: None

    before(module.Scheduler, "publish", forget)


TRAPS = {
    "freewheel.weight_sync.flat_file": trap_syncs,
    "freewheel.weight_sync.broadcast": trap_broadcasts,
    "freewheel.workers.services.rehearsing": trap_collectives,
    "freewheel.workers.services.engine": trap_engine_loads,
    "freewheel.trainer.saving": trap_checkpoint_writing,
    "freewheel.store.checkpoints": trap_checkpoint_sealing,
    "freewheel.trainer.optimizer": trap_steps,
    "freewheel.schedule.scheduler": trap_admission,
}


class Finder:
    """Sets a module's traps as soon as it has been imported, since importing it here would load torch."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in TRAPS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_trap(module):
            execute(module)
            TRAPS[name](module)

        spec.loader.exec_module = execute_and_trap
        return spec


sys.meta_path.insert(0, Finder)
