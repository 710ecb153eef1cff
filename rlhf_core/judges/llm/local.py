"""A Hugging Face model, in this process."""

from collections.abc import Sequence
from itertools import takewhile

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.hashing import derive_seed
from rlhf_core.judges.llm.asking import Call, Done, Refused
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.settings import LanguageModel
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource

NEARLY_GREEDY = 1e-3


class LocalModel:
    def __init__(self, settings: LanguageModel, source: ModelSource, hardware: Hardware) -> None:
        heat = max(settings.sampling_temperature, NEARLY_GREEDY)
        sampling = Sampling(max_prompt_tokens=2**20, max_new_tokens=settings.max_tokens, temperature=heat)
        self._policy, self._batch = Policy.load(source, sampling, hardware), settings.concurrency

    def ask(self, calls: Sequence[Call], budget: Budget, done: Done) -> None:
        for start in range(0, len(calls), self._batch):
            part = list(takewhile(lambda call: budget.charge(), calls[start : start + self._batch]))
            if not part:
                return
            # A question cut to fit would lose its rubric, so it goes unanswered.
            fitting = [call for call in part if self._policy.fits(call.question)]
            seed = derive_seed([call.key for call in fitting])
            answers = self._policy.answer([call.question for call in fitting], seed) if fitting else []
            replies = {call: answer.text for call, answer in zip(fitting, answers, strict=True) if answer.finished}
            for call in part:
                done(call, replies.get(call, "") if call in fitting else Refused("it is longer than the model reads"))
