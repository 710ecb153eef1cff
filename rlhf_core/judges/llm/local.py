"""Asking a Hugging Face model that is loaded in this process."""

from collections.abc import Sequence
from itertools import takewhile

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.llm.asking import Call, OnReply, Refused
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.llm_settings import LanguageModel
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.runtime.hashing import derive_seed

NEARLY_GREEDY = 1e-3  # the sampler takes no temperature of 0


class LocalBackend:
    """The backend for a judge with no `base_url`. It generates `concurrency` replies at a time."""

    def __init__(self, settings: LanguageModel, source: ModelSource, hardware: Hardware) -> None:
        sampling = Sampling(
            max_new_tokens=settings.max_tokens,
            temperature=max(settings.sampling_temperature, NEARLY_GREEDY),
        )
        self._policy = Policy.load(source, sampling, hardware)
        if hardware.settings.uses_a_server:  # that holds the policy's architecture, and not the judge's
            self._policy.generator_name = "built-in"
        self._batch_size = settings.concurrency

    def ask(self, calls: Sequence[Call], budget: Budget, on_reply: OnReply) -> None:
        """Answer the calls in batches, until they are done or the budget is spent."""
        for start in range(0, len(calls), self._batch_size):
            batch = calls[start : start + self._batch_size]
            paid_for = list(takewhile(lambda call: budget.charge(), batch))
            if not paid_for:
                return
            # A question cut to fit would lose its rubric, so it goes unanswered.
            rooms = self._policy.room_after([call.question for call in paid_for])
            needed = self._policy.sampling.max_new_tokens
            replies = self._generate([call for call, room in zip(paid_for, rooms, strict=True) if room >= needed])
            for call in paid_for:
                on_reply(call, replies.get(call, Refused("it is longer than the model reads")))

    def _generate(self, calls: Sequence[Call]) -> dict[Call, str]:
        """The reply to each call, or "" for one that `max_tokens` cut off."""
        if not calls:
            return {}
        seed = derive_seed([call.key for call in calls])
        answers = [episode.reply for episode in play(self._policy, [call.question for call in calls], seed)]
        return {call: answer.text if answer.finished else "" for call, answer in zip(calls, answers, strict=True)}
