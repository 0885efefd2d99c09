"""Small jobs that need torch, which the controller never imports."""

from pathlib import Path

import torch

from freewheel.config.sections.model import TinySettings
from freewheel.model.policy import Policy
from freewheel.model.tiny import save_tiny_weights
from freewheel.runtime.serving import Service
from freewheel.workers.placement import Hardware, usable_cores


class ModelToolsService(Service):
    def hardware(self) -> Hardware:
        return Hardware(usable_cores(), torch.cuda.device_count())

    def build_tiny(self, folder: Path, shape: TinySettings, seed: int, has_experts: bool) -> None:
        save_tiny_weights(folder, shape, seed, has_experts)

    def merge(self, adapters: Path, destination: Path) -> None:
        Policy(adapters, torch.device("cpu"), torch.float32).save(destination)
