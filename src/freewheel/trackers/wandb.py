"""A run on Weights & Biases, which gets the metrics, the events and the settings."""

import os
from typing import Any

from freewheel.config.sections.trackers import WandbSettings
from freewheel.extras import import_extra
from freewheel.store.folder import RunFolder


class WeightsAndBiases:
    """A `Tracker` that sends only what Freewheel gives it: no code, console output or machine data."""

    def __init__(
        self, wandb_settings: WandbSettings, folder: RunFolder, run_id: str, settings: dict[str, Any]
    ) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # its telemetry too, and it is read on import
        wandb = import_extra("wandb", "wandb", "trackers.wandb")
        no_collection = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            **{"name": folder.path.name} | wandb_settings.model_dump(exclude_none=True),
            id=run_id,
            resume="allow",
            dir=folder.trackers,
            config=settings,
            settings=no_collection,
        )
        # Its own steps may never go back, but an evaluation's row comes after later steps' rows.
        self._run.define_metric("*", step_metric="step")

    def metrics(self, step: int, seconds: float, values: dict[str, float]) -> None:
        self._run.log({"step": step, "time": seconds} | values)

    def event(self, step: int, kind: str, message: str) -> None:
        self._run.write_logs(f"step {step}, {kind}: {message}\n")

    def flush(self) -> None:
        """There is nothing to flush: wandb's helper process writes and uploads by itself."""

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
