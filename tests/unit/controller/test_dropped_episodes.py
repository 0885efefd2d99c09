from freewheel.store.episodes import DROPPED
from freewheel.store.readers.search import Filter, Search

from support.simulated.rollouts import SimulatedRun


def test_a_dropped_episode_is_found_under_the_step_whose_metrics_count_it():
    def uneven(chance, episode):
        return chance.expovariate(1) ** 2, chance.random() > 0.1

    run = SimulatedRun({"a": uneven}, steps=40, mode="async", max_staleness=1, stragglers="retry").run()
    search = Search(run.database)
    for step, dropped in enumerate(run.dropped, start=1):
        for state in DROPPED:
            counted = sorted(episode.id for episode in dropped.get(state, ()))
            assert sorted(search.ids(Filter(first=step, last=step, state=state))) == counted
    stale = [episode for dropped in run.dropped for episode in dropped.get("stale", ())]
    assert {episode.reward for episode in stale} == {None, 1.0}  # both running and finished ones
