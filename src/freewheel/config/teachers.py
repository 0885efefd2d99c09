"""Which teacher each source has, and the rules that a recipe with teachers must keep."""

from collections.abc import Mapping, Sequence

from freewheel.config.sections.algorithm import TEACHER_KEYS, AlgorithmSettings
from freewheel.config.sections.rollout import RolloutSettings, SourceSettings
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.errors import suggest
from freewheel.records import POLICY, START


def teacher_names(algorithm: AlgorithmSettings, sources: Sequence[SourceSettings]) -> dict[str, str]:
    names = {
        source.name: algorithm.teacher if source.teacher is None else source.teacher for source in sources
    }
    return {source: teacher for source, teacher in names.items() if teacher}


def check_teachers(
    algorithm: AlgorithmSettings,
    rollout: RolloutSettings,
    sources: Sequence[SourceSettings],
    models: Mapping[str, SecondModelSettings],
) -> None:
    """Raises `ValueError`, as a validator does."""
    teachers = teacher_names(algorithm, sources)
    for source in sources:
        key = "algorithm.teacher" if source.teacher is None else f"{source.key}.teacher"
        if source.name in teachers:
            _check_teacher(key, teachers[source.name], algorithm, rollout, models)
        elif not algorithm.uses_rewards:
            raise ValueError(
                f"this algorithm learns only from a teacher, and {source.key} has none. "
                f"Set {key} to a hub name, a folder or a name of [models]."
            )
    if teachers:
        _check_loss(algorithm)
        return
    for key in TEACHER_KEYS:
        if key != "teacher" and getattr(algorithm, key) != AlgorithmSettings.model_fields[key].default:
            raise ValueError(
                f"algorithm.{key} would have no effect: it is only for a teacher. "
                f'Set algorithm.teacher, which for a self-teacher is "{POLICY}" or "{START}".'
            )


def _check_teacher(
    key: str,
    name: str,
    algorithm: AlgorithmSettings,
    rollout: RolloutSettings,
    models: Mapping[str, SecondModelSettings],
) -> None:
    known = [POLICY, START, *models]
    if name not in known and "/" not in name and not name.startswith("$"):
        raise ValueError(
            f"{key}: '{name}' is no folder, no hub name such as owner/model, and no name of [models]. "
            f"{suggest(name, known)}"
        )
    if name == POLICY and algorithm.hint == "none":
        raise ValueError(f"{key}: the policy always agrees with itself. Set algorithm.hint.")
    if name not in models or not models[name].url:
        return
    if algorithm.distills_top_k:
        raise ValueError(
            f'{key}: a server scores only the sampled token. Set algorithm.distill_loss = "sampled", '
            f"or give models.{name} a name in place of its url."
        )
    if rollout.temperature != 1:
        raise ValueError(
            f"{key}: a server scores given tokens at a temperature of 1, so the student would learn a "
            "flatter or sharper teacher. Set rollout.temperature = 1."
        )


def _check_loss(algorithm: AlgorithmSettings) -> None:
    if algorithm.distills_top_k:
        return
    if algorithm.objective_spec.has_sequence_ratio or algorithm.correction in ("sequence-mask", "m2po"):
        part = algorithm.objective if algorithm.objective_spec.has_sequence_ratio else algorithm.correction
        raise ValueError(
            f'a teacher gives each token an advantage of its own during the update, which "{part}" can\'t '
            'take. Choose another, or set algorithm.distill_loss = "top-k".'
        )
