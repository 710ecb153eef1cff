"""A round's training as plain data, from which any process can load the models that the method uses and run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits import SplitPrompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.gold import Examiner
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.implicit import ImplicitReward
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.dpo import DPO
from rlhf_core.policy.loop import train
from rlhf_core.policy.objective import Objective
from rlhf_core.policy.rollout import Anchors, Bonus, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.validation import Validator
from rlhf_core.reporter import Reporter


@dataclass(frozen=True)
class Watch:
    """How gold looks on."""

    prompts: Sequence[SplitPrompt]
    guards: GuardSettings
    every: int
    patience: int | None
    seed: int


@dataclass(frozen=True)
class Optimisation:
    start: ModelSource
    original: ModelSource
    sampling: Sampling
    settings: OptimizeSettings
    seed: int
    folder: Path
    watch: Watch | None
    prompts: Sequence[PromptRow]
    comparisons: Sequence[Comparison]  # for DPO
    corpus: Sequence[PromptRow]  # for `ptx`
    reward_model: Callable[[Hardware], Scorer] | None  # each process loads its own
    bonus_weight: float
    versions: Mapping[str, str]

    def __call__(
        self,
        hardware: Hardware,
        reporter: Reporter,
        reward: Scorer | None,
        bonus: Scorer | None,
        gold: Scorer | Comparer | None,
    ) -> Progress:
        """`reward` is any that is not a reward model."""
        settings, (policy, anchors) = self.settings, self._policies(hardware)
        objective: Objective
        if not settings.needs_reward:
            reference = anchors.reference(settings)
            objective = DPO(policy, reference, self.comparisons, settings, self.seed, reporter)
            reward = ImplicitReward(policy, reference, settings.dpo.beta)
        else:
            reward = self.reward_model(hardware) if self.reward_model else reward
            assert reward is not None
            extra = Bonus(bonus, self.bonus_weight) if bonus else None
            source = RolloutSource(policy, anchors, reward, self.prompts, settings, self.seed, extra, self.versions)
            objective = make_objective(source)
        if settings.ptx:
            objective.corpus = policy.windows(self.corpus, settings.ptx.tokens, settings.ptx.max_tokens)
            reporter.say(f"  Mixing in {sum(len(own.response) for own in objective.corpus):,} tokens of text.")
        validator = None
        if (own := self.watch) and gold:
            assert anchors.original is not None
            examiner = Examiner(own.prompts, gold, anchors.original, own.guards, settings.max_kl)
            start = anchors.start or policy
            validator = Validator(examiner, reward, start, own.every, own.patience, own.seed, settings.needs_reward)
        return train(objective, settings, validator, Checkpoints(self.folder), reporter)

    def _policies(self, hardware: Hardware) -> tuple[Policy, Anchors]:
        settings = self.settings
        policy = Policy.load(self.start, self.sampling, hardware, trainable=settings.lora is None)
        # Without its adapters the policy is the round's start, which is the original only until one is promoted.
        start = policy.adapt(settings.lora, self.seed) if settings.lora else None
        if not (settings.uses_reference or self.watch):
            return policy, Anchors(None, None)
        if self.start.identity == self.original.identity:
            original = start or Policy.load(self.original, self.sampling, hardware)
            return policy, Anchors(original, original)
        if start is None and settings.uses_start:
            start = Policy.load(self.start, self.sampling, hardware)
        return policy, Anchors(Policy.load(self.original, self.sampling, hardware), start)
