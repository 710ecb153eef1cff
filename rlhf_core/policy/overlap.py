"""`optimize.overlap`: preparing the next step's batch while this step trains.

The batch of step n + 1 is sampled just before step n's update, and so is one step stale when it is learned from. An
inference server samples it in the background, and any other generator at once. Then it is judged in the background.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhf_core.episodes.batch import as_turn
from rlhf_core.episodes.types import Turn
from rlhf_core.errors import InputError
from rlhf_core.generation.samples import Sample
from rlhf_core.models.encoding import Exchange
from rlhf_core.policy.rollout import BatchScores, Rollout, RolloutSource
from rlhf_core.policy.tracking import timed
from rlhf_core.runtime.background import in_background

STATE = "next_batch/0/"  # the prefix in a checkpoint
# At these steps the batch is also judged in the main thread. At first, no answer may earn the part that would differ.
CHECKED_STEPS = (1, 8, 64)


@dataclass(frozen=True)
class NextBatch:
    step: int
    answers: list[Turn]  # on the CPU
    verdicts: BatchScores | None  # None if the reward cannot run in the background

    @property
    def texts(self) -> list[str]:
        return [answer.text for answer in self.answers]


class Overlap:
    """Makes each step's rollout from the batch that the step before began."""

    def __init__(self, source: RolloutSource) -> None:
        self._source = source
        self._group = source.policy.hardware.group
        self._next: Future[NextBatch | None] | None = None  # only the first process's has a result
        self._next_step = 0
        self._next_answers: Callable[[], Sequence[Turn]] = list  # waits for them, and not for their verdicts

    def roll(self, step: int, value_head: nn.Module | None) -> Rollout:
        """Begin the batch of the step after this one, and return this one's rollout."""
        source = self._source
        metrics: dict[str, float] = {}
        with timed(metrics, "sample"):
            if self._next is None:
                self._judge_in_background(step, source.start_answers(step))
            next_answers = source.start_answers(step + 1) if step < source.settings.steps else None
        with timed(metrics, "reward"):
            batch = self._take_batch()
            assert batch.step == step
            if step in CHECKED_STEPS:
                self._require_same_in_main_thread(batch)
            if next_answers is not None:  # only now, so that a judge is never asked twice at once
                self._judge_in_background(step + 1, next_answers)
            verdicts = batch.verdicts or source.judge(step, batch.texts)
        answers = [answer.to(source.policy.hardware.device) for answer in batch.answers]
        return source.rollout_of(step, answers, verdicts, value_head, metrics)

    def wait(self) -> None:
        """Return once the generator and the reward are idle."""
        if self._next is not None:
            wait([self._next])

    def _judge_in_background(self, step: int, sampled: Callable[[], Sequence[Turn]]) -> None:
        source = self._source

        def finish() -> NextBatch | None:
            if not self._group.is_main:
                return None
            answers = list(sampled())
            verdicts = (
                source.judge(step, [one.text for one in answers], alone=True) if source.judges_in_background else None
            )
            return NextBatch(step, answers, verdicts)

        self._next = in_background(finish)
        self._next_step = step
        self._next_answers = sampled

    def _require_same_in_main_thread(self, batch: NextBatch) -> None:
        """Raise if the judges give other scores in a thread, as one does that needs signals and catches its errors."""
        if batch.verdicts is None:
            return
        in_main_thread = self._source.judge(batch.step, batch.texts)
        if in_main_thread == batch.verdicts:
            return
        # A judge that is random also differs from itself, so both are asked again.
        if self._source.judge(batch.step, batch.texts) != in_main_thread:
            return
        self._judge_in_background(batch.step, lambda: batch.answers)
        if self._take_batch().verdicts == batch.verdicts:
            raise InputError(
                "In the background, the reward or its bonus gives other scores than it otherwise does. It may use "
                "signals, as math-verify does. Change that, or turn `optimize.overlap` off."
            )

    def _take_batch(self) -> NextBatch:
        """Wait for the batch that is being prepared, and return it."""
        assert self._next is not None
        batch = self._group.broadcast(self._next.result())
        assert batch is not None
        self._next = None
        return batch

    def state(self) -> dict[str, Tensor]:
        """The next batch's answers, since the weights that wrote them are gone. A resumed run judges them again."""
        if self._next is None:
            return {}
        answers = self._group.from_first(self._next_answers)
        tensors = {
            "step": torch.tensor(self._next_step),
            "policy_version": torch.tensor(answers[0].policy_version),
            "lengths": torch.tensor([len(answer.exchange.response) for answer in answers]),
            "finished": torch.tensor([answer.finished for answer in answers]),
            "tokens": torch.tensor([token for answer in answers for token in answer.exchange.response]),
            "log_probs": torch.cat([answer.log_probs for answer in answers]),
            "entropies": torch.cat([answer.entropies for answer in answers]),
        }
        return {STATE + name: tensor for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` returned."""
        saved = {key.removeprefix(STATE): tensor for key, tensor in state.items() if key.startswith(STATE)}
        if not saved:
            return
        policy = self._source.policy
        step = int(saved["step"])
        lengths = saved["lengths"].tolist()
        prompts = policy.encode([row.prompt for row in self._source.prompts_at(step)])
        tokens = saved["tokens"].split(lengths)
        log_probs = saved["log_probs"].split(lengths)
        entropies = saved["entropies"].split(lengths)
        answers = []
        for row, prompt in enumerate(prompts):
            sample = Sample(
                exchange=Exchange(prompt, tuple(tokens[row].tolist())),
                finished=bool(saved["finished"][row]),
                log_probs=log_probs[row],
                entropies=entropies[row],
                values=torch.zeros_like(log_probs[row]),
                policy_version=int(saved["policy_version"]),
            )
            answers.append(as_turn(policy, sample))
        self._judge_in_background(step, lambda: answers)
