"""A rank reads its own share of a batch from the files that rollout workers wrote."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial

from freewheel.records import Trace, TraceOutline
from freewheel.store.episodes import read_from_file
from freewheel.trainer.shares import Traces
from freewheel.workers.api import FiledBatch


def fetch_share(batch: FiledBatch, own: Collection[int], sent: Mapping[int, list[Trace]]) -> Traces:
    """The traces of the episodes `own`, and outlines of the rest."""
    read_tree = cache(partial(read_from_file, batch.run))
    share: list[Sequence[Trace | TraceOutline]] = list(batch.outlines)
    for index in own:
        filed = batch.locations[index]
        if filed is None:
            share[index] = sent[index]
        else:
            location, position = filed
            share[index] = list(read_tree(location).tree())[position].traces
    return share
