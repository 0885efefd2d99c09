"""The sections for the three kinds of worker."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from freewheel.config.mesh import Mesh
from freewheel.config.sections.base import Amount, Count, Positive, PositiveAmount, Section, Share

Device = Annotated[str, Field(pattern=r"^(cpu|cuda:\d+)$")]
StepNumber = Annotated[str, Field(pattern=r"^\d+$")]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/@]+/?$")]
Beta = Annotated[float, Field(ge=0, lt=1)]
ServerKind = Literal["vllm", "sglang"]
"""Registers the inference servers. Each is the module of that name in `engines/servers`."""

USABLE_SHARE = 0.85
"""Of a GPU's memory, for all that is planned on it."""
DEDICATED_GPU_SHARE = 0.8
SHARED_GPU_SHARE = 0.6
"""For the engines on a GPU of their own, and on one that evaluators use too."""
COLOCATED_SERVER_SHARE = 0.4
"""For a server on a trainer's GPU, which is awake only while the trainer is idle."""


class WorkerSettings(Section):
    """The keys that the trainer, the engines and the evaluator have in common."""

    workers: Count | None = None
    devices: list[Device] = Field(default_factory=list)
    """The devices to use, such as `["cuda:1", "cuda:2"]` or `["cpu"]`. By default the trainer takes the first
    GPUs and the engines take the rest, or share the trainer's if none is left. The evaluator shares the last
    engine's device."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype to compute in. `"auto"` is bf16 on a GPU, and on a CPU [where it is
    faster](architecture.md#precision). The trainer always keeps the trained weights in fp32."""
    compile: bool = False
    """Fuse each layer's small operations with `torch.compile`, which delays the first step. This is meant for
    GPUs, and was on for [the measured GPU speeds](performance.md#what-has-run-on-a-gpu)."""
    threads: Positive | None = None
    """The number of CPU threads. By default the cores are divided among the workers. When no engine is
    generating during a step, a CPU trainer then uses all the cores."""
    timeout: PositiveAmount = 60.0
    """A worker that sends no heartbeat for this many seconds is [replaced](stability.md#supervision)."""


class OptimizerSettings(Section):
    """The optimiser's keys, which `[trainer]` and `[warm_start]` have in common."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`"muon"` uses Muon for the layers' weight matrices, and AdamW for the other parameters."""
    lr: Amount = 1e-6
    """AdamW's learning rate."""
    muon_lr: Amount = 0.02
    """Muon's learning rate."""
    beta1: Beta = 0.9
    """AdamW's decay rate for the first moment."""
    beta2: Beta = 0.999
    """AdamW's decay rate for the second moment."""
    weight_decay: Amount = 0.0
    """The weight decay. It applies only to matrices."""
    max_grad_norm: PositiveAmount = 1.0
    """The gradient's norm is clipped to this. An update whose gradient isn't finite is skipped."""
    warmup_steps: Count = 0
    """The learning rate rises linearly over this many steps."""
    decay_share: Share = 0.0
    """The learning rate falls linearly over this final share of the steps."""

    def lr_scale(self, step: int, steps: int) -> float:
        """The share of the full learning rate that step `step` (from 1) of `steps` uses."""
        rising = step / self.warmup_steps if self.warmup_steps else 1.0
        falling = (steps - step + 1) / (self.decay_share * steps) if self.decay_share else 1.0
        return min(1.0, rising, falling)


class TrainerSettings(WorkerSettings, OptimizerSettings):
    """The process that computes gradients, its batches and its optimiser."""

    workers: Positive | None = None
    """The number of ranks that the trainer is [sharded](sharding.md) over. The default is one
    per entry of `devices`, or else 1."""
    replicas: Positive = 1
    """The number of whole copies of the weights that the ranks hold between them. With one for each node,
    [weights are gathered only within a node](sharding.md#the-mesh)."""
    context_parallel: Positive = 1
    """The number of ranks that [share the tokens of each forward pass](sharding.md#context-parallelism), so
    that an episode can be longer than one device holds."""
    expert_parallel: Positive = 1
    """The number of ranks that [share each layer's experts](sharding.md#expert-parallelism)."""
    batch_size: Positive = 64
    """The number of episodes (not prompts) per step. It must be a multiple of `rollout.group_size`."""
    value_lr: Amount | None = None
    """The learning rate of the critic's value head. The default is 10 times `lr`."""
    minibatches: Positive = 1
    """The number of optimiser updates in each epoch over a batch."""
    epochs: Positive = 1
    """The number of times that each batch is trained on."""
    micro_batch_tokens: Positive = 4096
    """The most tokens in one forward pass, with shared prefixes counted once. A longer sequence gets a pass
    of its own. If several passes share a long prefix, it takes up no more than half of this limit in each,
    however long it is."""
    activation_checkpointing: bool = False
    """Save memory by recomputing activations in the backward pass."""
    offload_optimizer: bool = False
    """Move the optimiser's state to host memory while the trainer's GPUs are
    [generating](scheduling.md#modes)."""
    routing_replay: bool = True
    """In a [mixture of experts](algorithms.md#mixtures-of-experts), train each token with the experts that
    the engine chose for it."""
    lr_changes: dict[StepNumber, Amount] = Field(default_factory=dict)
    """Maps a step to a factor that multiplies all learning rates from that step on, as in
    `{ 100 = 0.5, 200 = 0.1 }`. Each factor replaces the previous one."""

    @property
    def ranks(self) -> int:
        return self.workers or len(self.devices) or 1

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.ranks, self.replicas, self.context_parallel, self.expert_parallel)

    @model_validator(mode="after")
    def _mesh_is_possible(self) -> Self:
        _ = self.mesh
        return self

    def lr_scale(self, step: int, steps: int) -> float:
        begun = [first for first in self.lr_changes if int(first) <= step]
        return super().lr_scale(step, steps) * (self.lr_changes[max(begun, key=int)] if begun else 1.0)


class InferenceSettings(WorkerSettings):
    """The keys that `[engine]` and `[evaluator]` have in common."""

    kind: Literal["embedded", ServerKind] = "embedded"
    """Freewheel's embedded engine, or [an inference server](inference-servers.md#vllm-and-sglang)."""
    program: str = ""
    """The path of the server's executable. The default is `vllm` or `sglang` on `PATH`."""
    flags: list[str] = Field(default_factory=list)
    """Extra command-line flags for the server."""
    urls: list[Url] = Field(default_factory=list)
    """The URLs of [servers that are already running](inference-servers.md#servers-that-are-already-running).
    If this is set, Freewheel launches none."""
    api_key_env: str = ""
    """The name of the environment variable that holds the API key of those servers."""
    tensor_parallel: Positive = 1
    """The number of GPUs per server."""
    startup_timeout: PositiveAmount = 1800.0
    """The most seconds that a launched server may take to start."""
    verify_sync: Literal["auto", "full", "off"] = "auto"
    """How a server's [weight syncs are verified](rehearsal.md#every-sync-is-verified). `"full"` compares its
    checksums after every sync, however long that takes. Embedded engines are always verified."""
    memory_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a GPU's memory for the weights and the KV cache. The default is 0.8. If an engine and an
    evaluator share a GPU, it is 0.6 for the engine and 0.22 for the evaluator. On the trainer's GPU, it is
    0.2 for the engine and 0.12 for the evaluator."""
    cache_gb: PositiveAmount | None = None
    """The size of the KV cache in GB, instead of what `memory_share` leaves for it. On a CPU the default is 1
    for the engines and 0.5 for the evaluator, or enough for one episode if that is more."""
    max_running: Positive = 256
    """The most sequences that are decoded at once."""
    prefill_tokens: Positive = 2048
    """The most prompt tokens that are prefilled in one engine step."""
    guess_tokens: Count = 64
    """For [speculative decoding](architecture.md#speculative-decoding) in the embedded engine. When a
    decoding step has fewer than half this many tokens, the engine adds draft tokens, up to this total. 0
    turns speculative decoding off."""
    cuda_graphs: bool = True
    """Decode with CUDA graphs, in bf16 on a GPU. This needs Triton, and therefore a C compiler."""

    @property
    def is_server(self) -> bool:
        return self.kind != "embedded"

    @model_validator(mode="after")
    def _server_keys_fit(self) -> Self:
        if not self.is_server and (self.urls or self.tensor_parallel > 1):
            key = "urls" if self.urls else "tensor_parallel"
            raise ValueError(f'{key} is for a server. Set kind = "vllm" or "sglang".')
        if self.urls and self.workers not in (None, len(self.urls)):
            raise ValueError(f"each of the {len(self.urls)} urls is one worker. Leave workers out.")
        return self


class EngineSettings(InferenceSettings):
    """The inference engines that generate training episodes."""

    workers: Count | None = None
    """The number of engines. The default is one per GPU that the trainer doesn't use, or one per
    `tensor_parallel` such GPUs. With 0, the trainer's devices do all the generating."""
    lent_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a trainer GPU's memory that is used for generating under
    [colocation](scheduling.md#modes). The default is 0.2, or 0.4 for vLLM and SGLang. For a sharded trainer
    it is all the memory that the shard leaves free."""
    keep_cache_syncs: Count = 0
    """Dedicated engines keep their KV cache across this many consecutive weight syncs. That saves prefill,
    but new tokens then attend to keys and values from older weights. `train/cache_drift_kl` measures the
    effect."""
    weights: Literal["auto", "memory", "broadcast", "disk"] = "auto"
    """The [method of weight sync](scaling.md#weight-sync)."""
    bucket_mb: PositiveAmount = 256.0
    """The size of each bucket of a broadcast, in MB."""


class EvaluatorSettings(InferenceSettings):
    """The inference engines that run evaluations, so that training doesn't wait for them."""

    workers: Positive | None = None
    """The number of evaluator engines. The default is 1, or as many as `devices` or `urls` provide."""
