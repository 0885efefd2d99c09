import pytest

from freewheel.config.loading import load_recipe
from freewheel.errors import InputError
from freewheel.runtime.protocol import ResourceBundle
from freewheel.workers.placement import Hardware, place_workers
from freewheel.workers.resources import assign_bundles

from support.runs import write_recipe

VLLM = "engine.kind=vllm"
CLUSTER = "cluster.address=auto"


@pytest.fixture
def place(tmp_path):
    path = write_recipe(tmp_path, trainer={"devices": []}, engine={"devices": []}, eval=[{}])
    return lambda gpus, *overrides: place_workers(
        load_recipe(path, overrides), Hardware(8, gpus), evaluates=True
    )


def everyone(placement):
    return [*placement.trainers, *placement.engines, *placement.evaluators]


def test_devices_are_found_and_shared_out(place):
    assert [(worker.device, worker.dtype) for worker in everyone(place(3))] == [
        (f"cuda:{n}", "bfloat16") for n in (0, 1, 2, 2)
    ]
    assert sum(worker.memory_share for worker in everyone(place(1))[1:]) < 0.5
    assert [(worker.device, worker.threads) for worker in everyone(place(0, "engine.workers=2"))] == [
        ("cpu", n) for n in (4, 2, 2, 2)
    ]
    assert [worker.threads for worker in everyone(place(0, "engine.workers=0"))] == [8, 2]
    assert [worker.threads for worker in everyone(place(0, "trainer.workers=2"))] == [2, 2, 4, 2]


def test_servers_take_several_gpus_and_sleep_on_the_trainers(place):
    placement = place(8, "trainer.workers=4", VLLM, "engine.tensor_parallel=2", "schedule.mode=hybrid")
    assert [worker.gpus for worker in everyone(placement)] == [(0,), (1,), (2,), (3,), (4, 5), (6, 7), (7,)]
    assert [worker.memory_share for worker in placement.engines] == [0.8, 0.6]
    assert [worker.gpus for worker in placement.colocated_servers] == [(0, 1), (2, 3)]
    assert placement.evaluators[0].neighbours_share == 0.6
    crowded = place(4, "trainer.workers=4", "schedule.mode=hybrid")
    assert not crowded.engines and [worker.neighbours_share for worker in crowded.trainers] == [0, 0, 0, 0.12]
    wide = place(4, "evaluator.kind=vllm", "evaluator.tensor_parallel=4", "engine.workers=0")
    assert wide.evaluators[0].gpus == (0, 1, 2, 3)
    alone = place(1, VLLM, "schedule.mode=sync")
    assert (len(alone.engines), len(alone.colocated_servers)) == (0, 1)


@pytest.mark.parametrize(
    ("gpus", "overrides", "transports"),
    [
        (4, [], ("memory", "memory")),
        (4, [CLUSTER], ("broadcast", "disk")),
        (0, [CLUSTER], ("broadcast", "disk")),
        (1, [CLUSTER], ("disk", "disk")),
        (4, [VLLM], ("broadcast", "memory")),
        (4, [VLLM, "lora.rank=8", "evaluator.kind=sglang"], ("disk", "disk")),
        (0, [VLLM], ("disk", "memory")),
        (1, [VLLM, 'engine.urls=["http://a:1"]'], ("broadcast", "memory")),
    ],
)
def test_weights_go_the_fastest_way_that_works(place, gpus, overrides, transports):
    placement = place(gpus, *overrides)
    assert (placement.to_engines, placement.to_evaluators) == transports


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (1, ['engine.devices=["cuda:1"]'], r"engine\.devices names cuda:1, but torch sees 1"),
        (2, ["trainer.workers=4"], r"trainer needs 4 GPUs and can have 2.*Lower trainer\.workers"),
        (4, [CLUSTER, "engine.workers=4"], r"engine needs 4 GPUs and can have 3.*cluster\.gpus"),
        (2, [VLLM, "engine.tensor_parallel=2"], r"engine needs 2 GPUs and can have 1"),
        (4, [VLLM, "engine.tensor_parallel=2", "schedule.mode=sync"], r"must be a multiple"),
        (1, ['trainer.devices=["cpu", "cuda:0"]'], "mixes CPUs and GPUs"),
        (1, ["engine.weights=broadcast"], "from a GPU to itself"),
        (0, [VLLM, "engine.weights=broadcast"], "only over NCCL"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(place, gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        place(gpus, *overrides)


def test_on_a_cluster_workers_that_share_a_gpu_share_a_bundle(place):
    overrides = (CLUSTER, "trainer.workers=4", VLLM, "engine.tensor_parallel=2", "schedule.mode=hybrid")
    placement, bundles = assign_bundles(place(8, *overrides))
    assert bundles == [
        ResourceBundle("trainer", 2, 2, True),
        ResourceBundle("trainer 2", 2, 2, True),
        ResourceBundle("engine 0", 2, 2),
        ResourceBundle("engine 1", 2, 2),
    ]
    assert [(worker.bundle, worker.device) for worker in placement.trainers[2:]] == [
        ("trainer 2", "cuda:0"),
        ("trainer 2", "cuda:1"),
    ]
    assert [
        (worker.bundle, worker.gpus) for worker in (placement.colocated_servers[1], *placement.evaluators)
    ] == [
        ("trainer 2", (0, 1)),
        ("engine 1", (1,)),
    ]


@pytest.mark.parametrize("name", ["cluster-dense", "cluster-moe"])
def test_the_cluster_recipes_fill_their_gpus(name):
    recipe = load_recipe(name)
    placement, bundles = assign_bundles(
        place_workers(recipe, Hardware(32, recipe.cluster.gpus), evaluates=True)
    )
    assert sorted(bundle.gpus for bundle in bundles) == [1] * 16 + [4] * 4
    assert placement.to_engines == "broadcast"
    assert placement.engines[-1].memory_share + placement.evaluators[0].memory_share < 0.9


@pytest.mark.parametrize(
    ("overrides", "dtypes"),
    [
        ([], ["bfloat16"] * 3),
        (["trainer.dtype=float32"], ["float32"] * 3),
        (["evaluator.dtype=float32"], ["bfloat16", "bfloat16", "float32"]),
        ([VLLM], ["bfloat16", "float32", "bfloat16"]),
    ],
)
def test_a_cpu_computes_in_bf16_where_that_is_faster(tmp_path, overrides, dtypes):
    recipe = load_recipe(write_recipe(tmp_path, eval=[{}]), overrides)
    placement = place_workers(recipe, Hardware(8, 0, cpu_bf16=True), evaluates=True)
    assert [worker.dtype for worker in everyone(placement)] == dtypes
