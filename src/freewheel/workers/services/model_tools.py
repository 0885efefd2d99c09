"""What the set-up worker hosts."""

from pathlib import Path

import torch

from freewheel.config.sections.model import TinySettings
from freewheel.model.cpu_linear import has_fast_bf16
from freewheel.model.policy import Policy
from freewheel.model.tiny import save_tiny_weights
from freewheel.runtime.service import Service
from freewheel.workers.api import MODEL_TOOLS, ModelToolsApi
from freewheel.workers.placement import Hardware, usable_cores


@MODEL_TOOLS.implementation
class ModelToolsService(Service, ModelToolsApi):
    """Does small jobs that need torch, which the controller never imports."""

    async def hardware(self) -> Hardware:
        return Hardware(usable_cores(), torch.cuda.device_count(), has_fast_bf16())

    async def build_tiny(self, folder: Path, shape: TinySettings, seed: int, has_experts: bool) -> None:
        save_tiny_weights(folder, shape, seed, has_experts)

    async def merge(self, adapters: Path, destination: Path) -> None:
        Policy(adapters, torch.device("cpu"), torch.float32).save(destination)
