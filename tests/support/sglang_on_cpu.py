"""Runs the released SGLang on any CPU. Run it as `sglang` would be run, with the Python that has SGLang.

The HTTP server, the scheduler, the prefix cache, the sampler, the models and the weight updates are SGLang's
own. Its compiled kernels are missing, so it is told to use its plain PyTorch versions of them.
"""

import multiprocessing
import os
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import torch

MODELS = {"llama", "qwen3", "qwen3_moe"}
CPU_FLAGS = {
    "--device": "cpu",
    "--attention-backend": "torch_native",
    "--lora-backend": "torch_native",
    "--grammar-backend": "none",
    "--max-total-tokens": "16384",  # or its cache takes a share of the whole machine's memory
}


class MissingKernels(types.ModuleType):
    """SGLang imports some kernels whether it uses them or not."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*arguments, **keywords):
            raise NotImplementedError(f"{self.__name__}.{name} needs SGLang's compiled kernels")

        return kernel


def allow_import():
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    os.environ["SGLANG_FORCE_FUSED_OP_BACKEND"] = "torch"
    core = min(os.sched_getaffinity(0))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = f"{core}|{core}"  # it wants an entry for each rank
    for name in ("sgl_kernel", "sgl_kernel.kvcacheio"):
        sys.modules[name] = MissingKernels(name)
    if not torch.version.cuda:  # PyPI's torchvision then can't load the operators that its import describes
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
            )


def never_pin():
    """Pinned memory takes CUDA. SGLang wants it for the routed experts, and for LoRA's offsets."""
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **options: torch.empty(shape, dtype=dtype)
    torch.tensor = unpinned(torch.tensor)
    torch.zeros = unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def main():
    allow_import()
    torch._dynamo.config.disable = True  # compiling would take longer than all the tests
    files = Path(find_spec("sglang").origin).parent.glob("srt/models/*")
    unused_models = {file.stem for file in files} - MODELS
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused_models)  # or each rank imports hundreds
    # Its workers must inherit all this, and forking also spares each of them the imports.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda method, force: None
    from sglang.cli.main import main as run_sglang

    never_pin()
    for flag, value in CPU_FLAGS.items():
        sys.argv += [flag, value]
    sys.argv.append("--sleep-on-idle")
    run_sglang()


if __name__ == "__main__":
    main()
