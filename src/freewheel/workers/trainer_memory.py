"""What a trainer keeps on its devices between steps. A colocated engine gets what is left."""

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.model import LoraSettings

WEIGHTS_AND_ADAM_BYTES = 12
MOVING_AVERAGE_BYTES = 4
FROZEN_BYTES = 2


def persistent_bytes(algorithm: AlgorithmSettings | None, lora: LoraSettings | None) -> int:
    """The bytes that stay allocated for each parameter. Adapters are too small to count."""
    if algorithm is None:
        return WEIGHTS_AND_ADAM_BYTES
    has_reference_model = algorithm.kl_weight > 0 and (algorithm.reference is not None or not lora)
    reference = FROZEN_BYTES if has_reference_model else 0
    if lora:
        return reference + FROZEN_BYTES
    moving_average = MOVING_AVERAGE_BYTES if algorithm.objective_spec.uses_moving_average else 0
    return reference + WEIGHTS_AND_ADAM_BYTES + moving_average
