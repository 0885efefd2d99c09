"""The files of a checkpoint that a trainer writes."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from freewheel.model.policy import Policy

OPTIMIZER_FILE = "optimizer.safetensors"
AVERAGE_FILE = "average.safetensors"


@dataclass(frozen=True)
class SavedState:
    """A trainer's state, copied to the host so that it can be written while training goes on."""

    policy: Policy
    weights: dict[str, Tensor]
    files: dict[str, dict[str, Tensor]]
    """The tensors of each further file that this rank writes."""

    def write(self, folder: Path) -> None:
        self.policy.save(folder, self.weights)
        for name, tensors in self.files.items():
            if tensors:
                save_file(tensors, folder / name)
