import pytest

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.errors import InputError
from freewheel.trainer.algorithm_inputs import AlgorithmInputs


def test_a_missing_reference_model_is_reported_under_its_own_key(tmp_path):
    settings = AlgorithmSettings(kl_weight=0.1, reference=str(tmp_path / "gone"))
    with pytest.raises(InputError, match=r"^algorithm\.reference: .*gone does not exist"):
        AlgorithmInputs.gather(settings, is_resumed=False)
