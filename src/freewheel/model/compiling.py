"""Fuses the small operations between a layer's matrix products, with torch.compile."""

import os
import shutil
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def can_use_triton(device: torch.device) -> bool:
    """Triton needs Ampere or later for bf16, and builds its launchers with a C compiler."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    return any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))


def compile_function(function: Function) -> Function:
    """Compile once for any number of tokens. The first argument has a row for each token."""
    import torch._inductor.config
    import torch.fx.experimental._config

    # A pool of compilers would outlive a killed worker, and takes longer to start than these kernels do.
    torch._inductor.config.compile_threads = 1
    # Otherwise constants become inputs, and sizes that are equal by chance are taken to stay so.
    torch._dynamo.config.specialize_float = True
    torch.fx.experimental._config.use_duck_shape = False
    # transformers' decorators are one function each to torch, however many functions they wrap.
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(function, dynamic=True)

    def run(rows: Tensor, *arguments: Any, **keywords: Any) -> Any:
        chosen = compiled if rows.shape[-2] > 1 else function  # a single row would be compiled apart
        return chosen(rows, *arguments, **keywords)

    return cast(Function, run)


def compile_layers(layers: Iterable[nn.Module]) -> None:
    """Layers of one class share their compiled code, so this costs about as much as compiling one."""
    for layer in layers:
        for module in layer.modules():
            if hasattr(module, "experts"):  # routing replay keeps state for each layer
                module.forward = torch.compiler.disable(module.forward)
        layer.forward = compile_function(layer.forward)
