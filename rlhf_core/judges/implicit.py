"""A DPO policy as a judge: how much more likely it has made an answer than its reference did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Request
from rlhf_core.models.decoder import per_response
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource, read_notes


@dataclass(frozen=True)
class ImplicitReward:
    """β·log(π / π_ref), whose gaps between a prompt's answers are log-odds. Other prompts' are not comparable."""

    policy: Policy
    reference: Policy
    beta: float

    @classmethod
    def load(cls, policy: ModelSource, reference: ModelSource, beta: float, hardware: Hardware) -> Self:
        sampling = Sampling(**read_notes(policy.folder, "policy"))
        own, other = (Policy.load(source, sampling, hardware) for source in (policy, reference))
        if own.encoder.tokenizer.get_vocab() != other.encoder.tokenizer.get_vocab():
            raise InputError(f"{reference.name} has another vocabulary than {policy.name}, so it is not its reference.")
        return cls(own, other, beta)

    def score(self, requests: Sequence[Request]) -> list[float]:
        """Answers are read whole, as far as the context allows, whatever cap training had."""
        limit = self.policy.context
        episodes = [self.policy.episode(own.prompt, text, limit) for own in requests for text in own.responses]
        if not (distinct := list(dict.fromkeys(episodes))):  # equal texts must tie exactly
            return []
        own, before = (each.decoder.untempered().log_probs(distinct) for each in (self.policy, self.reference))
        scores = dict(zip(distinct, per_response(self.beta * (own - before), distinct).tolist(), strict=True))
        return [scores[episode] for episode in episodes]
