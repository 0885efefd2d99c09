"""The sections for the three kinds of worker."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from freewheel.config.sections.base import Amount, Count, Positive, PositiveAmount, Section, Share

Device = Annotated[str, Field(pattern=r"^(cpu|cuda:\d+)$")]
StepNumber = Annotated[str, Field(pattern=r"^\d+$")]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/@]+/?$")]
Beta = Annotated[float, Field(ge=0, lt=1)]

USABLE_SHARE = 0.85
"""Of a GPU's memory, for all that is planned on it."""
DEDICATED_GPU_SHARE = 0.8
SHARED_GPU_SHARE = 0.6
"""For the engines on a GPU of their own, and on one that evaluators use too."""
COLOCATED_SERVER_SHARE = 0.4
"""For a server on a trainer's GPU, which is awake only while the trainer is idle."""


class WorkerSettings(Section):
    workers: Count | None = None
    devices: list[Device] = Field(default_factory=list)
    """Such as `["cuda:1", "cuda:2"]` or `["cpu"]`. By default the trainer takes the first GPUs, and engines
    the rest or the same ones. The evaluator shares the last engine's."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`"auto"` is bf16 on a GPU and fp32 on a CPU. The weights that are trained are always fp32."""
    compile: bool = False
    """Fuse each layer's small operations with `torch.compile`, which delays the first step. It is meant for
    GPUs, and [the speeds measured on one](performance.md#what-has-run-on-a-gpu) have it on."""
    threads: Positive | None = None
    """By default a share of the cores. On a CPU the trainer takes every core for a step during which nothing
    is sampled."""
    timeout: PositiveAmount = 60.0
    """Seconds without a heartbeat after which it is [replaced](stability.md#supervision)."""


class OptimizerSettings(Section):
    """Shared by `[trainer]` and `[warm_start]`."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`"muon"` uses Muon for the layers' matrices and AdamW for the rest."""
    lr: Amount = 1e-6
    """AdamW's learning rate."""
    muon_lr: Amount = 0.02
    """Muon's."""
    beta1: Beta = 0.9
    """AdamW's, for the gradient."""
    beta2: Beta = 0.999
    """AdamW's, for its square."""
    weight_decay: Amount = 0.0
    """Only matrices decay."""
    max_grad_norm: PositiveAmount = 1.0
    """The gradient is clipped to this. An update whose gradient is not finite is skipped."""
    warmup_steps: Count = 0
    """A linear rise of the rate."""
    decay_share: Share = 0.0
    """A linear fall over this last share of the steps."""

    def lr_scale(self, step: int, steps: int) -> float:
        """The share of the full learning rate that step `step` (from 1) of `steps` uses."""
        rising = step / self.warmup_steps if self.warmup_steps else 1.0
        falling = (steps - step + 1) / (self.decay_share * steps) if self.decay_share else 1.0
        return min(1.0, rising, falling)


class TrainerSettings(WorkerSettings, OptimizerSettings):
    workers: Positive | None = None
    """The ranks that it is [sharded](scaling.md#sharded-training) over. By default one, or one for each of
    `devices`."""
    batch_size: Positive = 64
    """Episodes a step, a multiple of `rollout.group_size`."""
    value_lr: Amount | None = None
    """For the value head. By default 10 times `lr`."""
    minibatches: Positive = 1
    """Updates in each pass over a batch."""
    epochs: Positive = 1
    """Passes over a batch."""
    micro_batch_tokens: Positive = 4096
    """Distinct tokens in a forward pass. A longer sequence runs alone. A prefix that several passes share is
    computed once, and counts for at most half of this."""
    activation_checkpointing: bool = False
    """Less memory for a second forward pass."""
    offload_optimizer: bool = False
    """While a GPU trainer is lent, keep its optimiser's state on the host."""
    routing_replay: bool = True
    """For a [mixture of experts](algorithms.md#mixtures-of-experts)."""
    lr_changes: dict[StepNumber, Amount] = Field(default_factory=dict)
    """From each step on, a multiple of every rate, as in `{ 100 = 0.5, 200 = 0.1 }`."""

    @property
    def ranks(self) -> int:
        return self.workers or len(self.devices) or 1

    def lr_scale(self, step: int, steps: int) -> float:
        begun = [first for first in self.lr_changes if int(first) <= step]
        return super().lr_scale(step, steps) * (self.lr_changes[max(begun, key=int)] if begun else 1.0)


class InferenceSettings(WorkerSettings):
    """Shared by `[engine]` and `[evaluator]`."""

    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    """Freewheel's own engine, or [a server](scaling.md#vllm-and-sglang)."""
    program: str = ""
    """The server's program. By default the kind's name, on `PATH`."""
    flags: list[str] = Field(default_factory=list)
    """Further flags for that program."""
    urls: list[Url] = Field(default_factory=list)
    """Servers that are already running, to use in place of launching any."""
    api_key_env: str = ""
    """The name of the environment variable that holds their key."""
    tensor_parallel: Positive = 1
    """GPUs for each server."""
    startup_timeout: PositiveAmount = 1800.0
    """Seconds for a launched server to come up."""
    memory_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Of its GPU, for weights and cache. By default 0.8, or 0.6 and 0.22 where an engine and an evaluator
    share one, and 0.2 and 0.12 on the trainer's."""
    cache_gb: PositiveAmount | None = None
    """The KV cache, in place of what that share leaves. On a CPU the default is 1 for the engines and 0.5 for
    the evaluator, or one episode's worth if that is more."""
    max_running: Positive = 256
    """Sequences in a batch."""
    prefill_tokens: Positive = 2048
    """New prompt tokens in a step."""
    guess_tokens: Count = 64
    """A step with under half as many tokens is filled up to this with
    [guesses](architecture.md#a-shared-prefix-is-computed-once). 0 turns that off."""
    cuda_graphs: bool = True
    """In bf16 on a GPU, decode with CUDA graphs. That takes Triton, and so a C compiler."""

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
    workers: Count | None = None
    """By default one for each spare GPU, or for `tensor_parallel` of them. With 0 the trainer's devices do
    all the generating."""
    lent_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Of a trainer's GPU, for generating while it is lent. By default 0.2, or 0.4 for a server, and for a
    sharded trainer all that its shard leaves."""
    keep_cache_syncs: Count = 0
    """Dedicated engines keep their cache across this many syncs in a row. It saves prefills, and old keys
    then shape new tokens; `train/cache_drift_kl` shows by how much."""
    weights: Literal["auto", "memory", "broadcast", "disk"] = "auto"
    """[How they travel](scaling.md#how-weights-travel) from the trainer."""
    bucket_mb: PositiveAmount = 256.0
    """The size of each message of a broadcast."""


class EvaluatorSettings(InferenceSettings):
    workers: Positive | None = None
    """By default one, or as many as `devices` or `urls` give."""
