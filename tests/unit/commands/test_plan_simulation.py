"""The simulation and the memory estimate of `freewheel plan`, against values worked by hand."""

import math
from dataclasses import replace

import pytest
from pytest import approx

from freewheel.commands.plan.costs import Costs
from freewheel.commands.plan.memory import GB, Memory, ModelSize, estimate
from freewheel.commands.plan.ranking import Ranking, rank
from freewheel.commands.plan.simulation import Forecast, Simulation, Split
from freewheel.commands.plan.splits import Option, compare_splits
from freewheel.commands.plan.traffic import Links, Traffic, TrainingTime
from freewheel.commands.plan.workload import EpisodeShape, GroupShape, Workload
from freewheel.config.loading import load_recipe
from freewheel.engines.cost_model import CostModel
from freewheel.errors import InputError

from support.runs import write_recipe

# A batch is 2 groups of 4. Each episode samples 10 tokens in one turn, after a prompt of 20.
EVEN = Workload([GroupShape(20, [EpisodeShape(1, 10, 0, 0.0, reward) for reward in (0, 1, 0, 1)])])
QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 40_960}
QWEN3_32B = QWEN3 | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25_600}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
QWEN3_30B_A3B = QWEN3 | {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144}
QWEN3_30B_A3B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128}
QWEN3_30B_A3B |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768}
# 1,000 parameters in each of its tables, and 200 in attention and 600 in experts in each of its layers.
SMALL = {"vocab_size": 100, "num_hidden_layers": 2, "hidden_size": 10, "intermediate_size": 5, "head_dim": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
INSTANT = Links(8, math.inf, math.inf)


def seconds_per_step(tmp_path, costs, split, workload=EVEN, *overrides, links=INSTANT, steps=200):
    recipe = load_recipe(write_recipe(tmp_path), overrides)
    training = TrainingTime(recipe, Traffic.of(recipe, ModelSize.of(SMALL), split[1]), links)
    forecast = Simulation(recipe, costs, workload, Split(*split), steps, training).run()
    return 3600 / forecast.steps_per_hour, forecast


def test_taking_turns_costs_the_sum_of_both_sides(tmp_path):
    costs = Costs(decode_seconds=1.0, token_seconds=0.5, prefill_seconds=0.1, train_seconds=0.25)
    # Prefill 2 x 20 x 0.1, decoding 10 x (1 + 8 x 0.5), and training (2 x 20 + 80) x 0.25.
    seconds, forecast = seconds_per_step(tmp_path, costs, ("sync", 1, 0))
    assert (seconds, forecast.trainer_busy, forecast.staleness_max) == (approx(4 + 50 + 30), approx(1), 0)
    # Each device takes one group, and with two ranks half of the training.
    assert seconds_per_step(tmp_path, costs, ("sync", 1, 1))[0] == approx(2 + 30 + 30)
    assert seconds_per_step(tmp_path, costs, ("sync", 2, 0))[0] == approx(2 + 30 + 15)
    seconds, _ = seconds_per_step(tmp_path, costs, ("sync", 1, 0), EVEN, "engine.max_running=4")
    assert seconds == approx(4 + 60 + 30)
    slow_tool = Workload([GroupShape(20, [EpisodeShape(2, 10, 0, 7.0, reward) for reward in (0, 1, 0, 1)])])
    seconds, _ = seconds_per_step(tmp_path, replace(costs, overhead_seconds=3), ("sync", 1, 0), slow_tool)
    assert seconds == approx(84 + 7 + 3)


@pytest.mark.parametrize(("train", "asynchronous", "hybrid"), [(1.0, 120, 120), (0.1, 40, (40 + 12) / 2)])
def test_running_side_by_side_costs_the_slower_side_unless_the_trainer_helps(
    tmp_path, train, asynchronous, hybrid
):
    costs = Costs(decode_seconds=0.0, token_seconds=0.5, prefill_seconds=0.0, train_seconds=train)
    seconds, forecast = seconds_per_step(tmp_path, costs, ("async", 1, 1))
    assert seconds == approx(asynchronous, rel=0.01) and 0 < forecast.staleness_max <= 4
    assert (forecast.trainer_busy, forecast.engine_busy) == approx(
        (120 * train / seconds, 40 / seconds), abs=0.01
    )
    assert seconds_per_step(tmp_path, costs, ("hybrid", 1, 1))[0] == approx(hybrid, rel=0.1)


def test_hybrid_stops_lending_when_switching_costs_more_than_it_gains(tmp_path):
    costs = Costs(
        decode_seconds=4.0, token_seconds=0, prefill_seconds=0, train_seconds=0.01, switch_seconds=5
    )
    asynchronous, _ = seconds_per_step(tmp_path, costs, ("async", 1, 1))
    hybrid, _ = seconds_per_step(tmp_path, costs, ("hybrid", 1, 1))
    assert asynchronous / hybrid >= 0.97


@pytest.mark.parametrize("stragglers", ["retry", "wait", "trim"])
@pytest.mark.parametrize("mode", ["async", "hybrid"])
def test_stragglers_and_filters_neither_stall_a_simulation_nor_break_the_bound(tmp_path, mode, stragglers):
    workload = Workload.synthetic(4, 30, 3, 20, 10, 0.5, spread=1.5)
    costs = Costs(0.01, 0.001, 1e-4, 1e-3, 0.1, 0.1)
    workload.groups[::3] = [GroupShape(9, [EpisodeShape(1, 5, 0, 0, 1.0)])] * len(workload.groups[::3])
    overrides = (
        f"schedule.stragglers={stragglers}",
        "schedule.max_staleness=2",
        "algorithm.filter_groups=true",
    )
    _, forecast = seconds_per_step(tmp_path, costs, (mode, 2, 3), workload, *overrides)
    assert forecast.staleness_max == 2 and (forecast.discarded > 0) == (stragglers != "wait")


def test_an_engines_costs_are_found_from_its_steps_and_never_below_zero():
    fit = CostModel()
    free = CostModel()
    for rows, prefilled in ((1, 0), (8, 0), (8, 100), (30, 7)):
        fit.add(1, rows, prefilled, 0.5 + 0.1 * rows + 0.01 * prefilled)
        free.add(1, rows, prefilled, 0.5 - 0.001 * rows)
    assert list(fit.costs().values()) == approx([0.5, 0.1, 0.01])
    assert min(free.costs().values()) == 0 and CostModel().costs() == {}


@pytest.mark.parametrize(
    ("name", "config", "billions"), [("cluster-dense", QWEN3_32B, 32.8), ("cluster-moe", QWEN3_30B_A3B, 30.5)]
)
def test_the_cluster_recipes_fit_on_their_ranks_and_not_on_half_as_many(name, config, billions):
    recipe = load_recipe(name)
    size = ModelSize.of(config)
    assert size.parameters / 1e9 == approx(billions, abs=0.1)
    assert estimate(recipe, size, 16).trainer < 0.85 * 80 < estimate(recipe, size, 8).trainer
    assert estimate(recipe, size, 16).engine < recipe.evaluator.memory_share * 80


def test_each_axis_of_the_mesh_changes_the_memory_that_it_should():
    size = ModelSize.of(QWEN3_30B_A3B)

    def trainer_gb(*overrides):
        return estimate(load_recipe("cluster-moe", overrides), size, 16).trainer

    # 16 bytes for each parameter, over 8 ranks in place of 16.
    assert trainer_gb("trainer.replicas=2") - trainer_gb() == approx(size.parameters / 2**30)
    # A rank gathers two layers in bf16, of whose experts it needs an eighth. Less is left to reduce, too.
    assert trainer_gb() - trainer_gb("trainer.expert_parallel=8") > 4 * 128 * 3 * 2048 * 768 * 7 / 8 / 2**30
    halved = trainer_gb() - trainer_gb("trainer.context_parallel=2")
    assert trainer_gb() - trainer_gb("trainer.context_parallel=4") == approx(1.5 * halved) and halved > 1


def test_turns_that_are_ready_together_leave_the_controller_together(tmp_path):
    costs = Costs(decode_seconds=0.0, token_seconds=0.5, prefill_seconds=0, train_seconds=0, turn_seconds=1.0)
    # The engine gets nothing until all 8 are started. Its 80 tokens end at once, and then all 8 are scored.
    assert seconds_per_step(tmp_path, costs, ("sync", 1, 0))[0] == approx(8 + 40 + 8)


def traffic_of(tmp_path, *overrides):
    recipe = load_recipe(write_recipe(tmp_path), ["trainer.devices=[]", "trainer.workers=4", *overrides])
    traffic = Traffic.of(recipe, ModelSize.of(SMALL), 4)
    return traffic.dense, traffic.experts, traffic.replicas, traffic.attention, traffic.routing


def test_each_axis_of_the_mesh_moves_the_bytes_that_it_should(tmp_path):
    # Each of 3,600 parameters is gathered twice in bf16 and reduced once in fp32.
    assert traffic_of(tmp_path) == (3600 * 8 * 3 / 4, 0, 0, 0, 0)
    assert traffic_of(tmp_path, "lora.rank=2") == (3600 * 4 * 3 / 4, 0, 0, 0, 0)
    assert traffic_of(tmp_path, "trainer.replicas=2") == (3600 * 8 / 2, 0, 1800 * 4, 0, 0)
    # Queries and outputs of 4 heads, and a copy of the key head and its values for each of the two ranks.
    heads = 2 * (4 + 2) * 2 * 2 * 2 * 2 / 2
    output_row = 10 * 2 * 2 / 2
    assert traffic_of(tmp_path, "trainer.context_parallel=2")[3] == heads + output_row
    # A token's 10 numbers go to two experts and back, in two layers, and so do their gradients.
    routing = 10 * 2 * 2 * 2 * 2 * 2 / 2
    assert traffic_of(tmp_path, "trainer.expert_parallel=2") == (2400 * 8 * 3 / 4, 600 * 8 / 2, 0, 0, routing)
    repeated = traffic_of(tmp_path, "trainer.expert_parallel=2", "trainer.activation_checkpointing=true")
    assert repeated[4] == 1.5 * routing


@pytest.mark.parametrize(
    ("model", "key", "message"),
    [
        ("tiny", "context_parallel", r"model's \d query heads"),
        ("tiny", "expert_parallel", "has no experts"),
        ("tiny-moe", "expert_parallel", r"a layer has \d experts"),
    ],
)
def test_a_mesh_that_the_model_cannot_have_is_not_planned(tmp_path, model, key, message):
    trainer = {"devices": [], "workers": 11, key: 11}
    recipe = load_recipe(write_recipe(tmp_path, model={"name": model}, trainer=trainer))
    with pytest.raises(InputError, match=f"trainer.{key}.*{message}"):
        compare_splits(
            recipe, Costs(1, 1, 1, 1), EVEN, INSTANT, devices=22, device_gb=80, trainers=[], steps=1
        )


def test_a_group_that_spans_nodes_shares_their_network():
    links = Links(node_devices=4, link_gb=10, network_gb=2)
    assert links.ring_seconds(GB, 4) == links.all_to_all_seconds(GB, 4) == approx(1 / 10)
    assert links.ring_seconds(GB, 8) == approx(1 / 2)
    # Each of a node's devices is in a ring of its own.
    assert links.ring_seconds(GB, 2, stride=4) == approx(4 / 2)
    assert links.all_to_all_seconds(GB, 8) == approx(4 * (4 / 7) / 2)


def test_weights_move_while_ranks_compute_and_activations_do_not(tmp_path):
    costs = Costs(decode_seconds=1.0, token_seconds=0.5, prefill_seconds=0.1, train_seconds=0.25)

    def step(bytes_a_second, *overrides):
        links = Links(8, bytes_a_second / GB, math.inf)
        overrides = ("trainer.devices=[]", "trainer.workers=2", *overrides)
        return seconds_per_step(tmp_path, costs, ("sync", 2, 0), EVEN, *overrides, links=links)

    # Generating takes 32 s. A rank computes its 60 tokens in 15 s, and a pass brings it 14,400 bytes.
    assert step(1440)[0] == approx(32 + 15)
    seconds, forecast = step(720)
    assert (seconds, forecast.communicating) == approx((32 + 20, 5 / 20))
    assert step(1440, "trainer.micro_batch_tokens=30")[0] == approx(32 + 20)
    assert step(1440, "trainer.context_parallel=2")[0] == approx(32 + 15 + 60 * 116 / 1440)


def test_a_local_teacher_holds_up_a_batch_and_the_policy_adds_a_forward_pass(tmp_path):
    costs = Costs(0.0, 0.5, 0.0, train_seconds=0.25, teacher_seconds=0.5)
    teacher = ("algorithm.teacher=start", "algorithm.hint=demonstration")
    apart = (*teacher, "cluster.address=auto")
    # Generating takes 40 s, scoring 60 s and training 30 s.
    assert seconds_per_step(tmp_path, costs, ("sync", 1, 0), EVEN, *apart)[0] == approx(40 + 60 + 30)
    # The scheduler doesn't see the wait for a teacher, and so keeps just two batches under way.
    assert seconds_per_step(tmp_path, costs, ("async", 1, 1), EVEN, *apart)[0] == approx(130 / 2, rel=0.02)
    # On one machine it shares the last engine's GPU.
    assert seconds_per_step(tmp_path, costs, ("async", 1, 1), EVEN, *teacher)[0] == approx(100, rel=0.03)
    itself = ("algorithm.teacher=policy", "algorithm.hint=demonstration")
    assert seconds_per_step(tmp_path, costs, ("sync", 1, 0), EVEN, *itself)[0] == approx(40 + 30 + 10)


def test_the_noise_of_a_simulation_is_that_of_its_steps(tmp_path):
    costs = Costs(1.0, 0.0, 0.0, 0.0)
    # The two groups of a batch take 10 s in the first step, and 30 s in the second.
    groups = [GroupShape(1, [EpisodeShape(1, tokens, 0, 0.0, 0)]) for tokens in (10, 10, 30, 30)]
    _, forecast = seconds_per_step(tmp_path, costs, ("sync", 1, 0), Workload(groups), steps=2)
    assert forecast.standard_error == approx(10 / 20)
    assert seconds_per_step(tmp_path, costs, ("sync", 1, 0))[1].standard_error == approx(0)


def test_choices_within_the_measured_error_or_the_noise_are_not_ranked():
    def option(speed, noise=0.0, too_large=None):
        forecast = Forecast(speed, 1, 1, 0, 0, 0, 0, noise)
        return Option(Split("async", 1, 1), forecast, Memory(1, 1, 1), too_large)

    fastest, close, behind, noisy = option(120), option(100), option(98), option(90, noise=0.2)
    too_large = option(125, too_large="trainer")
    assert rank([noisy, behind, too_large, close, fastest]) == Ranking(fastest, [close, noisy])
    assert rank([too_large]) == Ranking(None, [])


def test_rollout_workers_share_the_turns_and_leave_the_controller_its_part(tmp_path):
    def step(share):
        costs = Costs(0.0, 0.5, 0, 0, turn_seconds=1.0, controller_share=share)
        return seconds_per_step(tmp_path, costs, ("sync", 1, 0), EVEN, "rollout.workers=2")[0]

    # Each worker starts 4 episodes, and ends them. The controller does its part once they have ended.
    assert (step(0.0), step(1.0)) == approx((4 + 40 + 4, 40 + 16))
