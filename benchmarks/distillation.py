"""Distillation on the vault: a trained teacher against GRPO, and a self-teacher where GRPO has no gradient.

    python benchmarks/distillation.py teacher runs/vault-teacher
    python benchmarks/distillation.py whole-runs runs/vault-teacher
    python benchmarks/distillation.py self runs/vault-teacher

The teacher's run is trained first if the folder doesn't exist. `teacher` tunes each method in one process,
and keeps its finished runs. `whole-runs` repeats the chosen settings with `freewheel train`.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from array import array
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from pathlib import Path

import torch
from measure import Measured, print_header, print_row, train, vault_start
from one_process import LocalRun, local_run
from to_target import Comparison, Curve, describe

from freewheel.chat.formats.hermes import format_call, format_turn
from freewheel.config.loading import load_recipe
from freewheel.model.policy import Policy
from freewheel.records import Episode, Message, is_trained_turn
from freewheel.rollout.scripted import demonstration, play_script, saying
from freewheel.rollout.task_source import TaskSources
from freewheel.rollout.tasks import TaskSampler
from freewheel.startup.recipe_models import second_models_of
from freewheel.store.folder import RunFolder
from freewheel.teaching.hinted_traces import TEMPLATES
from freewheel.workers.services.teacher import score_traces
from freewheel.workers.specs import TeacherSpec

SCORE = "eval/val/reward"
TEACHER_STEPS = 30
EVAL_EPISODES = 32
"""How often a student is validated."""
FIRST_EVAL_TASKS = 8
LIMIT = 1536
PILOT_SEEDS = (0,)


def settings(algorithm: str, *candidates: tuple[int, int, float]) -> list[str]:
    """Each candidate is a batch size, a group size and a learning rate."""
    return [
        f"{algorithm} trainer.batch_size={batch} rollout.group_size={group} trainer.lr={rate}"
        for batch, group, rate in candidates
    ]


TOP_K = "rollout.top_k=16"
DISTILL = "algorithm.name=distill algorithm.distill_loss="
STUDENT_CANDIDATES = ((8, 1, 1e-3), (4, 1, 5e-4), (4, 1, 1e-3), (4, 1, 2e-3), (2, 1, 5e-4), (2, 1, 1e-3))
GRPO_CANDIDATES = (
    *((16, 4, 1e-3), (16, 4, 5e-4), (16, 4, 2e-3), (16, 4, 4e-3), (16, 8, 5e-4), (32, 8, 1e-3)),
    *((8, 4, 2.5e-4), (8, 4, 5e-4), (8, 4, 1e-3), (8, 4, 2e-3), (8, 4, 4e-3), (8, 2, 2e-3)),
    *((4, 4, 1e-3), (4, 2, 1e-3), (4, 4, 5e-4), (4, 2, 2e-3), (2, 2, 5e-4), (2, 2, 1e-3)),
)
"""As many as the three losses have together."""
TEACHER_ARMS = {
    "grpo": settings("algorithm.name=grpo", *GRPO_CANDIDATES),
    "sampled": settings(f"{DISTILL}sampled", *STUDENT_CANDIDATES),
    "top-k": settings(f"{DISTILL}top-k {TOP_K}", *STUDENT_CANDIDATES),
    "forward-top-k": settings(f"{DISTILL}forward-top-k {TOP_K}", *STUDENT_CANDIDATES),
}
CHOSEN = {
    "sampled": settings("algorithm.name=distill", (2, 1, 5e-4))[0],
    "grpo": settings("algorithm.name=grpo", (4, 2, 1e-3))[0],
}
HINTED = "algorithm.name=distill algorithm.hint=demonstration"
SELF_ARMS = {
    "grpo": "",
    "start-sampled": f"{HINTED} algorithm.teacher=start",
    "start-forward": f"{HINTED} algorithm.teacher=start algorithm.distill_loss=forward-top-k {TOP_K}",
    "policy-forward": f"{HINTED} algorithm.teacher=policy algorithm.distill_loss=forward-top-k {TOP_K}",
}
SELF_STEPS = 50
SELF_TARGET = 0.95
HINTED_TASKS = 400
FLAWLESS = "source.vault.options.habits=0"


def trained_teacher(folder: Path) -> Path:
    if not folder.exists():
        overrides = ["warm_start.seed=0", f"run.steps={TEACHER_STEPS}", f"run.dir={folder}"]
        command = [sys.executable, "-m", "freewheel", "train", "vault-grpo", *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return RunFolder(folder).checkpoints.find(TEACHER_STEPS)


def first_step_at(run: Measured, score: float) -> int | None:
    return next((row["step"] for row in run.rows(SCORE) if row[SCORE] >= score), None)


def curve(run: Measured) -> str:
    return " ".join(f"{row['step']}:{row[SCORE]:.2f}" for row in run.rows(SCORE))


async def validate(run: LocalRun, target: float) -> float:
    """Its score, or an upper bound if the first few tasks show that it is below the target."""
    tasks = run.eval_tasks
    missed = 0.0
    for part in (tasks[:FIRST_EVAL_TASKS], tasks[FIRST_EVAL_TASKS:]):
        missed += (1 - await run.evaluate(part)) * len(part)
        if 1 - missed / len(tasks) < target:
            break
    return 1 - missed / len(tasks)


async def learn(start: Path, teacher: Path, target: float, overrides: list[str]) -> Curve:
    is_taught = "algorithm.name=distill" in overrides
    models = [f"model.name={start}", f"algorithm.teacher={teacher if is_taught else ''}"]
    recipe = load_recipe("vault-grpo", ["warm_start=false", *models, *overrides])
    async with local_run(recipe) as run:
        teacher_policy = Policy(teacher, torch.device("cpu"), torch.float32)
        sampler = TaskSampler(run.tasks, str(recipe.run.seed))
        for episodes in count(recipe.trainer.batch_size, recipe.trainer.batch_size):
            batch = await run.sample(sampler.next_task() for _ in range(recipe.groups_per_batch))
            if is_taught:
                add_scores(teacher_policy, TeacherSpec.of(recipe), batch)
            run.step(batch)
            if episodes % EVAL_EPISODES == 0:
                yield episodes, await validate(run, target)


def add_scores(teacher: Policy, spec: TeacherSpec, batch: list[Episode]) -> None:
    traces = [trace for episode in batch for trace in episode.traces]
    scores = score_traces(teacher, torch.float32, traces, spec, on_pass=lambda: None)
    for trace, own in zip(traces, scores, strict=True):
        trace.teacher_logprobs = array("f", own.logprobs)
        trace.teacher_support_logprobs = array("f", own.support_logprobs)


def against_grpo(folder: Path, arms: list[str], seeds: list[int], extra: list[str]) -> None:
    """Each run stops once it has the teacher's validation score."""
    teacher = trained_teacher(folder)
    target = Measured(folder).rows(SCORE)[-1][SCORE]
    results = folder.with_name(f"{folder.name}-students")
    comparison = Comparison(
        results, partial(learn, vault_start(results), teacher, target), target, LIMIT, PILOT_SEEDS
    )
    methods = {arm: [" ".join([own, *extra]) for own in TEACHER_ARMS[arm]] for arm in arms or TEACHER_ARMS}
    comparison.report(methods, seeds)


def whole_runs(folder: Path, arms: list[str], seeds: list[int], extra: list[str]) -> None:
    """The chosen settings under `freewheel train`, where sampling runs ahead and the teacher has a worker."""
    teacher = trained_teacher(folder)
    target = Measured(folder).rows(SCORE)[-1][SCORE]
    print_header("Method", "Settings", "Episodes to the target", "Mean")
    for arm in arms or CHOSEN:
        overrides = [*CHOSEN[arm].split(), "warm_start.seed=0", *extra]
        if arm != "grpo":
            overrides.append(f"algorithm.teacher={teacher}")
        counts = [episodes_in_whole_run([*overrides, f"run.seed={seed}"], target) for seed in seeds]
        print_row(arm, CHOSEN[arm], *describe(counts, LIMIT))


def episodes_in_whole_run(overrides: list[str], target: float) -> int | None:
    batch_size = load_recipe("vault-grpo", overrides).trainer.batch_size
    length = [f"run.steps={LIMIT // batch_size}", f"eval.val.every={EVAL_EPISODES // batch_size}"]
    with train("vault-grpo", [*overrides, *length], partial(first_step_at, score=target)) as run:
        step = first_step_at(run, target)
        return step and step * batch_size


async def hinted_conversations() -> list[list[Message]]:
    """For each task, a solution after a prompt with the hint, and a failure after one without.

    A pretrained model can use a hint as it is. The tiny model has to be shown what one is for.
    """
    recipe = load_recipe("vault-grpo", [FLAWLESS])
    task_sources = TaskSources(second_models_of(recipe))
    source = await task_sources.load(recipe.source[0])
    conversations = []
    async with AsyncExitStack() as cleanup:
        await task_sources.start(cleanup, trial=False)
        for task in source.tasks[:HINTED_TASKS]:
            solved = Episode(task)
            await play_script(source, solved, demonstration, scored=False)
            turns = [format_turn(message) for message in solved.messages if is_trained_turn(message)]
            solved.messages[0]["content"] += TEMPLATES["demonstration"].format(hint="\n".join(turns))
            # It passes the switch, and gives up at the door, which is three turns from the end.
            failing = [turn for turn in turns[:-3] if "switch" not in turn]
            failing.append(format_call("submit", {"vault_id": "unknown", "code": "unknown"}))
            failed = Episode(task)
            await play_script(source, failed, saying(failing), scored=False)
            conversations += [solved.messages[:-1], failed.messages[:-1]]
    return conversations


def self_teacher(folder: Path, arms: list[str], seeds: list[int], extra: list[str]) -> None:
    model = trained_teacher(folder)
    data = folder.with_name(f"{folder.name}-hints.jsonl")
    if not data.exists():
        rows = [json.dumps({"messages": messages}) for messages in asyncio.run(hinted_conversations())]
        data.write_text("\n".join(rows) + "\n")
    warm_start = f"data={json.dumps(str(data))}, steps=200, lr=2e-3, warmup_steps=10, decay_share=0.4"
    setting = [
        f"model.name={model}",
        f"warm_start={{{warm_start}, seed=0, threads=1, on_checkpoints=true}}",
        FLAWLESS,
        "rollout.temperature=0.5",
        "trainer.batch_size=16",
        "rollout.group_size=4",
        "trainer.lr=1e-3",
        f"run.steps={SELF_STEPS}",
        f"run.patience={SELF_STEPS}",
        "eval.val.every=10",
        "check.enabled=false",
    ]
    print_header("Arm", "Seed", "Steps with a gradient", "Steps before a success", "Validation")
    for seed in seeds:
        for arm in arms or SELF_ARMS:
            overrides = [*setting, *SELF_ARMS[arm].split(), f"run.seed={seed}", *extra]
            with train("vault-grpo", overrides, lambda run: first_step_at(run, SELF_TARGET)) as run:
                steps = run.rows()
                with_gradient = sum(row["train/backward_episodes"] > 0 for row in steps)
                failed = next((row["step"] - 1 for row in steps if row["train/reward"] > 0), len(steps))
                print_row(arm, seed, f"{with_gradient} of {len(steps)}", failed, curve(run))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    experiments = {"teacher": against_grpo, "whole-runs": whole_runs, "self": self_teacher}
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("teacher_run", type=Path)
    parser.add_argument("--arms", nargs="+", default=[], choices=[*(TEACHER_ARMS | SELF_ARMS)])
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--overrides", nargs="+", default=[], help="for every arm")
    arguments = parser.parse_args()
    experiment = experiments[arguments.experiment]
    experiment(arguments.teacher_run.absolute(), arguments.arms, arguments.seeds, arguments.overrides)


if __name__ == "__main__":
    main()
