"""A DPO policy as a judge: how much more likely it has made an answer than its reference did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy, stored_sampling
from rlhf_core.judges.base import Request, Score
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import ImplicitJudge
from rlhf_core.models.decoder import per_response
from rlhf_core.models.storage.catalog import ImplicitTraining, ModelCatalog
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.runtime.hashing import digest

DEFAULT_BETA = 0.1


@dataclass(frozen=True)
class ImplicitReward:
    """Scores an answer by β·log(π / π_ref).

    The gap between two answers to one prompt is a log-odds. Scores for different prompts are not comparable.
    """

    policy: Policy
    reference: Policy
    beta: float

    @classmethod
    def load(cls, policy: ModelSource, reference: ModelSource, beta: float, hardware: Hardware) -> Self:
        """Load both models with the policy's saved settings. Raises InputError if their vocabularies differ."""
        sampling = stored_sampling(policy)
        loaded_policy = Policy.load(policy, sampling, hardware)
        loaded_reference = Policy.load(reference, sampling, hardware)
        if loaded_policy.encoder.tokenizer.get_vocab() != loaded_reference.encoder.tokenizer.get_vocab():
            raise InputError(f"{reference.name} has another vocabulary than {policy.name}, so it is not its reference.")
        return cls(loaded_policy, loaded_reference, beta)

    def score(self, requests: Sequence[Request]) -> list[Score]:
        """Score each answer whole. One that does not fit the context gets no score."""
        exchanges = []
        for request in requests:
            exchanges += [self.policy.conversation(request.prompt, answer) for answer in request.answers]
        # Each is scored once, so that equal texts tie exactly.
        distinct = [exchange for exchange in dict.fromkeys(exchanges) if self.policy.can_read(exchange)]
        if not distinct:
            return [None] * len(exchanges)
        policy_log_probs = self.policy.decoder.untempered().log_probs(distinct)
        reference_log_probs = self.reference.decoder.untempered().log_probs(distinct)
        rewards = per_response(self.beta * (policy_log_probs - reference_log_probs), distinct)
        reward_of = dict(zip(distinct, rewards.tolist(), strict=True))
        return [reward_of.get(exchange) for exchange in exchanges]


class ImplicitKind(JudgeKind[ImplicitJudge]):
    """`kind: implicit`. Its identity is that of the policy, with a hash of the reference's identity and β."""

    gets_whole_replies = True  # the reasoning is part of what the policy gives a probability to

    def identify(self, catalog: ModelCatalog) -> Judge:
        policy = catalog.resolve(self.settings.model)
        training = self._training(catalog)
        reference = catalog.resolve(training.reference)
        identity = f"{policy.identity} (implicit, {digest(reference.identity, training.beta)[:8]})"
        return Judge(self.settings, f"the implicit reward of {policy.name}", identity)

    def load(self, context: JudgeContext) -> ImplicitReward:
        policy = context.catalog.resolve(self.settings.model)
        training = self._training(context.catalog)
        reference = context.catalog.resolve(training.reference)
        return ImplicitReward.load(policy, reference, training.beta, context.hardware)

    def _training(self, catalog: ModelCatalog) -> ImplicitTraining:
        """The reference and β: as the settings give them, or else as the catalog recorded them in training."""
        reference = self.settings.reference
        beta = self.settings.beta
        recorded = catalog.implicit_training(self.settings.model)
        if recorded is not None:
            reference = reference or recorded.reference
            beta = beta or recorded.beta
        if reference is None:
            raise InputError(
                f"{self.settings.model} has no trained scoring head, and was not trained here by DPO. To score by its "
                "log-ratio to another model, give the judge in YAML: `{kind: implicit, model: …, reference: …}`."
            )
        return ImplicitTraining(reference, beta or DEFAULT_BETA)
