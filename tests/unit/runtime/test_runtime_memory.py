import gc
import weakref

from freewheel.runtime.memory import GarbageCollector


class Cycle:
    """Only the collector can free one."""

    def __init__(self):
        self.itself = self


def test_a_collection_frees_a_cycle_that_has_grown_old():
    cycle = Cycle()
    reference = weakref.ref(cycle)
    gc.collect()
    del cycle
    gc.collect(1)
    assert reference() is not None
    GarbageCollector().sweep_if_due()
    assert reference() is None
