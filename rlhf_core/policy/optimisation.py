"""A round's training as plain data, from which any process can load the models that the algorithm uses and run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits import SplitPrompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.implicit import ImplicitReward
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.loop import train
from rlhf_core.policy.preference_source import PreferenceSource
from rlhf_core.policy.rollout import Anchors, Bonus, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.validation import Validator
from rlhf_core.reporter import Reporter


@dataclass(frozen=True)
class Watch:
    """How the gold judge evaluates the policy during training."""

    prompts: Sequence[SplitPrompt]  # from the validation side
    guards: GuardSettings
    every: int  # steps between evaluations
    patience: int | None  # evaluations with no new best before training stops. None: gold is only recorded
    seed: int


@dataclass(frozen=True)
class Optimisation:
    """One run of policy training. It can be pickled for worker processes, and calling it runs it."""

    start: ModelSource  # the policy to train
    original: ModelSource  # the policy before any round
    sampling: Sampling
    settings: OptimizeSettings
    seed: int
    folder: Path  # for the checkpoints
    watch: Watch | None
    prompts: Sequence[PromptRow]
    comparisons: Sequence[Comparison]  # for an algorithm that needs no reward
    corpus: Sequence[PromptRow]  # for `ptx`
    reward_model: Callable[[Hardware], Scorer] | None  # loads it, so that each process has a copy
    bonus_weight: float
    versions: Mapping[str, str]  # of the models, for the table of rollouts

    def __call__(
        self,
        hardware: Hardware,
        reporter: Reporter,
        reward: Scorer | None,
        bonus: Scorer | None,
        gold: Scorer | Comparer | None,
    ) -> Progress:
        """Train the policy, from the newest checkpoint if there is one. `reward` is used if `reward_model` is None."""
        settings = self.settings
        policy, anchors = self._load_policies(hardware)

        source: RolloutSource | PreferenceSource
        if settings.needs_reward:
            proxy = self.reward_model(hardware) if self.reward_model else reward
            assert proxy is not None
            weighted = Bonus(bonus, self.bonus_weight) if bonus else None
            source = RolloutSource(policy, anchors, proxy, self.prompts, settings, self.seed, weighted, self.versions)
        else:
            reference = anchors.reference(settings)
            beta = settings.method.implicit_reward_beta
            assert beta is not None
            proxy = ImplicitReward(policy, reference, beta)
            source = PreferenceSource(policy, reference, self.comparisons, settings, self.seed, reporter)
        objective = make_objective(source)

        if settings.ptx:
            objective.corpus = policy.windows(self.corpus, settings.ptx.tokens, settings.ptx.max_tokens)
            token_count = sum(len(window.response) for window in objective.corpus)
            reporter.say(f"  Mixing in {token_count:,} tokens of text.")

        validator = self._validator(policy, anchors, proxy, gold)
        return train(objective, settings, validator, Checkpoints(self.folder), reporter)

    def _load_policies(self, hardware: Hardware) -> tuple[Policy, Anchors]:
        """Load the policy to train, and only those frozen policies that the algorithm or gold will run."""
        settings = self.settings
        policy = Policy.load(self.start, self.sampling, hardware, trainable=settings.lora is None)
        # Without its adapters the policy is the round's start, which is the original only until one is promoted.
        start = policy.adapt(settings.lora, self.seed) if settings.lora else None
        # An algorithm with no reward is measured by its implicit reward, which needs the reference.
        if settings.needs_reward and not settings.uses_reference and not self.watch:
            return policy, Anchors(None, None)
        if self.start.identity == self.original.identity:
            original = start or Policy.load(self.original, self.sampling, hardware)
            return policy, Anchors(original, original)
        if start is None and settings.uses_start:
            start = Policy.load(self.start, self.sampling, hardware)
        original = Policy.load(self.original, self.sampling, hardware)
        return policy, Anchors(original, start)

    def _validator(
        self, policy: Policy, anchors: Anchors, proxy: Scorer, gold: Scorer | Comparer | None
    ) -> Validator | None:
        """What has gold evaluate the policy during training. None if no judge does."""
        watch = self.watch
        if not watch or not gold:
            return None
        assert anchors.original is not None
        return Validator(
            evaluator=GoldEvaluator(watch.prompts, gold, anchors.original, watch.guards, self.settings.max_kl),
            proxy=proxy,
            start=anchors.start or policy,
            every=watch.every,
            patience=watch.patience,
            seed=watch.seed,
            warns_if_flat=self.settings.needs_reward,
        )
