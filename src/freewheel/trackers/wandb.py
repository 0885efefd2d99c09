"""A run on Weights & Biases, which gets the metrics, the events and the settings."""

import os
from typing import Any

from freewheel.config.sections.trackers import WandbSettings
from freewheel.extras import need
from freewheel.store.folder import RunFolder


class WeightsAndBiases:
    def __init__(
        self, own: WandbSettings, folder: RunFolder, identity: str, settings: dict[str, Any]
    ) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # its telemetry too, and it is read on import
        wandb = need("wandb", "wandb", "trackers.wandb")
        reticent = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            **{"name": folder.path.name} | own.model_dump(exclude_none=True),
            id=identity,
            resume="allow",
            dir=folder.trackers,
            config=settings,
            settings=reticent,
        )
        # Its own steps may never go back, but an evaluation's row comes after later steps' rows.
        self._run.define_metric("*", step_metric="step")

    def metrics(self, step: int, seconds: float, values: dict[str, float]) -> None:
        self._run.log({"step": step, "time": seconds} | values)

    def event(self, step: int, kind: str, message: str) -> None:
        self._run.write_logs(f"step {step}, {kind}: {message}\n")

    def flush(self) -> None:
        """Its helper process writes and uploads by itself."""

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
