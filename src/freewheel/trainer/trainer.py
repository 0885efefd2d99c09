"""Carries out recorded steps: the same record and tokens always give the same weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from freewheel.config.sections.algorithm import AlgorithmSettings, is_plugin
from freewheel.config.sections.workers import TrainerSettings
from freewheel.errors import InputError
from freewheel.model.folder import VALUE_HEAD_FILE
from freewheel.model.policy import Policy
from freewheel.model.stored import map_tensors
from freewheel.model.value_head import ValueHead
from freewheel.records import SequenceId, StepRecord, StepResult, Trace
from freewheel.trainer.advantages import Advantages
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.trainer.average import MovingAverage
from freewheel.trainer.losses import ImitationLoss, PerToken, PolicyLoss, Predictions, Traces
from freewheel.trainer.optimizer import Optimizer
from freewheel.trainer.packing import Pack
from freewheel.trainer.passes import Passes
from freewheel.trainer.plugins import Plugin
from freewheel.trainer.saving import AVERAGE_FILE, OPTIMIZER_FILE, SavedState
from freewheel.trainer.token_metrics import TokenMetrics

MicroBatches = Sequence[Sequence[SequenceId]]


class Trainer:
    """With no `algorithm` it imitates the action tokens, which is how a warm start trains.

    Every rank of a sharded policy is given the same calls, and returns the same results.
    """

    def __init__(
        self,
        policy: Policy,
        settings: TrainerSettings,
        algorithm: AlgorithmSettings | None,
        dtype: torch.dtype,
        algorithm_inputs: AlgorithmInputs | None = None,
    ) -> None:
        algorithm_inputs = algorithm_inputs or AlgorithmInputs()
        self.policy, self._algorithm, self._dtype = policy, algorithm, dtype
        self._ranks = policy.ranks
        self.critic = ValueHead(policy) if algorithm and algorithm.has_critic else None
        if self.critic and algorithm_inputs.value_head:
            self.critic.load(*algorithm_inputs.value_head)
        self.optimizer = Optimizer(policy, settings, self.critic)
        self.average: MovingAverage | None = None
        self._reference = (
            self._load_reference(algorithm_inputs.reference) if algorithm and algorithm.kl_weight else None
        )
        parts = {"advantage": algorithm.advantage, "objective": algorithm.objective} if algorithm else {}
        self._plugins = {
            key: Plugin(key, part, algorithm_inputs.plugins[part])
            for key, part in parts.items()
            if is_plugin(part)
        }
        self.passes = 0
        if settings.compile:
            policy.compile()
        if settings.activation_checkpointing:
            policy.checkpoint_activations()
        if policy.routing and algorithm and settings.routing_replay:
            policy.routing.check_replay()

    def step(self, record: StepRecord, traces: Traces) -> StepResult:
        torch.set_num_threads(record.threads)
        torch.manual_seed(record.seed)
        self._configure(record)
        loss = self._policy_loss(record, traces) if self._algorithm else ImitationLoss(traces)
        result, readings = StepResult(), TokenMetrics(version=record.step - 1)
        losses: list[float] = []
        norms: list[float] = []
        for micro_batches, episodes in zip(record.updates, record.minibatches, strict=False):
            if not micro_batches:
                continue
            if isinstance(loss, PolicyLoss):
                self._look_before_update(loss, micro_batches, record, traces)
            weights, total = loss.token_weights(episodes), torch.zeros((), device=self.policy.device)
            passes = self._passes(record.temperature, frozen=self._warms_up_critic(record))
            for pack, predictions in passes.run(self._own_share(micro_batches, traces), self._budget):
                losses_A, columns = loss(pack, predictions)
                weighted = (losses_A * pack.line_up(weights)).sum()
                weighted.backward()
                total += weighted.detach()
                columns |= {"logprob": predictions.logprobs_A, "entropy": predictions.entropy_A}
                readings.add(columns, first_update=not norms)
                if not norms and record.probe in pack.names:
                    result.probe_logprobs = pack.by_sequence(predictions.logprobs_A)[record.probe].tolist()
            result.packed_tokens += passes.tokens
            readings.add_routes(passes.tallies)
            norms.append(self.optimizer.step(record.lr_scale))
            losses.append(float(total))
            if self.average and self._algorithm and math.isfinite(norms[-1]):
                self.average.update(self._algorithm.ewma_beta)
        if not norms and record.probe is not None:
            self._observe_probe(record.probe, record.temperature, traces, result, readings)
        totals, counts, probes = zip(
            *self._ranks.gather((losses, result.packed_tokens, result.probe_logprobs)), strict=True
        )
        losses, result.packed_tokens = [*map(sum, zip(*totals, strict=True))], sum(counts)
        result.probe_logprobs = max(probes, key=len)
        applied = [number for number, norm in enumerate(norms) if math.isfinite(norm)]
        result.applied_updates, result.non_finite_updates = len(applied), len(norms) - len(applied)
        result.weights_are_finite = not applied or self.optimizer.weights_are_finite()
        metrics = readings.metrics(self._ranks) | (
            loss.credit.metrics if isinstance(loss, PolicyLoss) else {}
        )
        for name, values in (("loss", losses), ("grad_norm", norms)):
            metrics[name] = sum(values[number] for number in applied) / max(1, len(applied))
        result.metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        return result

    def pack(self, names: Sequence[SequenceId], traces: Traces) -> Pack:
        return Pack(_select(names, traces), self.policy.device)

    def predict(self, pack: Pack, temperature: float) -> Predictions:
        return self._passes(temperature).predict(pack)

    @torch.no_grad()
    def score(self, trace: Trace, temperature: float) -> list[float]:
        """The log-probabilities of a trace's actions."""
        return self.predict(self.pack([(0, 0)], [[trace]]), temperature).logprobs_A.tolist()

    def copy_state(self) -> SavedState:
        files = {self._ranks.file_name(OPTIMIZER_FILE): self.optimizer.copy_state()}
        if self.critic:
            files[VALUE_HEAD_FILE] = self.critic.copy_weights()
        if self.average:
            files[self._ranks.file_name(AVERAGE_FILE)] = self.average.copy_state()
        return SavedState(self.policy, self.policy.copy_weights(), files)

    def restore(self, checkpoint: Path) -> None:
        self.policy.load(checkpoint)
        self.optimizer.load_state(map_tensors(checkpoint, OPTIMIZER_FILE))
        if self.critic:
            self.critic.load(checkpoint / VALUE_HEAD_FILE)
        self.average = None
        if stored := map_tensors(checkpoint, AVERAGE_FILE):
            self.average = MovingAverage(self.policy.trainable, self._ranks)
            self.average.load_state(stored)

    @property
    def _budget(self) -> int:
        return self.optimizer.settings.micro_batch_tokens

    def _passes(self, temperature: float, *, frozen: bool = False) -> Passes:
        entropy_grad = self._algorithm is not None and self._algorithm.entropy_bonus > 0
        return Passes(
            self.policy, self.critic, self._dtype, temperature, self._count_pass, entropy_grad, frozen
        )

    def _count_pass(self) -> None:
        self.passes += 1

    def _own_share(self, micro_batches: MicroBatches, traces: Traces) -> list[dict[SequenceId, Trace]]:
        return [_select(names, traces) for names in self._ranks.turns(micro_batches)]

    def _load_reference(self, folder: Path | None) -> Policy:
        """Under LoRA the starting model is the policy with its adapters off."""
        if folder is None and self.policy.adapters:
            return self.policy
        reference = self.policy.reference(folder or self.policy.folder, self._dtype)
        if reference.vocabulary_size != self.policy.vocabulary_size:
            raise InputError(
                f"algorithm.reference: {folder} has another vocabulary than the model. Use one of its family."
            )
        if self.optimizer.settings.compile:
            reference.compile()
        return reference

    def _configure(self, record: StepRecord) -> None:
        if record.settings is not None:
            self.optimizer.settings = TrainerSettings(**record.settings["trainer"])
            self._algorithm = AlgorithmSettings(**record.settings["algorithm"])
        averages = self._algorithm is not None and self._algorithm.objective == "ewma"
        self.average = (
            (self.average or MovingAverage(self.policy.trainable, self._ranks)) if averages else None
        )

    def _warms_up_critic(self, record: StepRecord) -> bool:
        return self._algorithm is not None and record.step <= self._algorithm.critic_warmup_steps

    def _policy_loss(self, record: StepRecord, traces: Traces) -> PolicyLoss:
        """It is given what must be known of the whole batch before any update changes the weights."""
        settings, plugins, trains_policy = self._algorithm, self._plugins, not self._warms_up_critic(record)
        assert settings is not None
        credit = Advantages(
            settings, record, traces, plugins["advantage"].advantages if "advantage" in plugins else None
        )
        objective = plugins["objective"].objective if "objective" in plugins else None
        loss = PolicyLoss(settings, credit, traces, trains_policy=trains_policy, own_objective=objective)
        everything = [names for update in record.updates for names in update]
        moves = sum(map(bool, record.updates)) > 1
        # GAE needs all of an episode's values. Often the pass that trains gives just that.
        splits_episodes = any(index for names in everything for _, index in names)
        wants_values = settings.has_critic and (moves or splits_episodes or settings.correction == "m2po")
        wants_proximal = trains_policy and moves and settings.has_proximal_policy and self.average is None
        if wants_values or wants_proximal:
            logprobs, values = self._survey(everything, record, traces)
            loss.proximal = logprobs if wants_proximal else {}
            credit.take_values(values)
        if self._reference and trains_policy:
            with self._reference.without_adapters():
                loss.reference = self._survey(everything, record, traces, self._reference)[0]
        return loss

    def _look_before_update(
        self, loss: PolicyLoss, micro_batches: MicroBatches, record: StepRecord, traces: Traces
    ) -> None:
        if self._algorithm is None or self._warms_up_critic(record):
            return
        if self.average:
            with self.average.in_place():
                loss.proximal = self._survey(micro_batches, record, traces)[0]
        if self._algorithm.correction == "m2po":
            loss.find_outliers(self._survey(micro_batches, record, traces)[0])

    @torch.no_grad()
    def _survey(
        self, micro_batches: MicroBatches, record: StepRecord, traces: Traces, reference: Policy | None = None
    ) -> tuple[PerToken, PerToken]:
        """Each sequence's log-probabilities, and the critic's values if there is one."""
        logprobs: PerToken = {}
        values: PerToken = {}
        seen: set[SequenceId] = set()
        missing = []
        for names in micro_batches:  # each epoch has them all again
            missing.append([name for name in names if name not in seen])
            seen.update(names)
        passes = self._passes(record.temperature)
        if reference:  # a policy of its own, so it chooses its own experts
            passes = replace(passes, policy=reference, critic=None, replays_routes=False)
        for pack, predictions in passes.run(self._own_share(missing, traces), self._budget):
            logprobs |= pack.by_sequence(predictions.logprobs_A)
            values |= {} if predictions.values_A is None else pack.by_sequence(predictions.values_A)
        return self._pool(logprobs), self._pool(values)

    def _pool(self, own: PerToken) -> PerToken:
        # As arrays, since a pickled tensor takes along all of the tensor that it is a view of.
        parts = self._ranks.gather({name: each.numpy() for name, each in own.items()})
        return {name: torch.from_numpy(each) for part in parts for name, each in part.items()}

    @torch.no_grad()
    def _observe_probe(
        self,
        probe: SequenceId,
        temperature: float,
        traces: Traces,
        result: StepResult,
        readings: TokenMetrics,
    ) -> None:
        """A step with no gradient still reports entropy and mismatch, from one sequence."""
        predictions = self.predict(self.pack([probe], traces), temperature)
        readings.add({"logprob": predictions.logprobs_A, "entropy": predictions.entropy_A}, first_update=True)
        result.probe_logprobs = predictions.logprobs_A.tolist()


def _select(names: Sequence[SequenceId], traces: Traces) -> dict[SequenceId, Trace]:
    return {name: traces[name[0]][name[1]] for name in names}
