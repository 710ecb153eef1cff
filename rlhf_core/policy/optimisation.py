"""A round's training as plain data, from which any process can load the models that the algorithm uses and run it.

"Gold" is a judge that training does not learn from, and the "proxy" is the reward that it does learn from.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.data.tools import has_tools
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.types import Environment
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.implicit import ImplicitReward
from rlhf_core.judges.own_reward import PlusOwnReward
from rlhf_core.models.quantising import quantise_blocks
from rlhf_core.models.settings import Sampling, StoredType, is_quantised
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.policy.algorithm import make_objective
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.loop import train
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.rollout import Anchors, Bonus, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.validation import Validator
from rlhf_core.runtime.reporter import Reporter


@dataclass(frozen=True)
class Watch:
    """How the gold judge evaluates the policy during training."""

    prompts: Sequence[SplitPrompt]  # the validation prompts
    guards: GuardSettings  # limits on how far the answers' length, variety and the like may move from the original's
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
    watch: Watch | None  # None if no judge evaluates the policy during training
    prompts: Sequence[PromptRow]  # the training prompts
    comparisons: Sequence[Comparison]  # for an algorithm that `reads_votes`
    corpus: Sequence[PromptRow]  # the plain text that `optimize.ptx` mixes in
    reward_model: Callable[[Hardware], Scorer] | None  # loads the reward, so that each process has a copy
    bonus_weight: float  # of the second reward that `__call__` gets as `bonus`
    versions: Mapping[str, str]  # of the models, for the table of rollouts
    stored_type: StoredType = "base"
    bonus_is_required: bool = False
    judges_in_background: bool = False  # whether the reward and the bonus may run in a thread, beside training
    adds_own_reward: bool = False  # whether the environment's, if it has one, is added to the reward

    def __call__(
        self,
        hardware: Hardware,
        reporter: Reporter,
        reward: Scorer | None,
        bonus: Scorer | None,
        gold: Scorer | Comparer | None,
        environment: Environment | None = None,
        gold_environment: Environment | None = None,
    ) -> Progress:
        """Train the policy, from the newest checkpoint if there is one. `reward` is used if `reward_model` is None."""
        settings = self.settings
        policy, anchors = self._load_policies(hardware)

        if settings.needs_reward:
            proxy = self.reward_model(hardware) if self.reward_model else reward
        else:
            beta = settings.method.implicit_reward_beta
            assert beta is not None
            proxy = ImplicitReward(policy, anchors.reference(settings), beta)
        assert proxy is not None
        if self.adds_own_reward and environment and environment.rules().has_reward:
            proxy = PlusOwnReward(proxy)
        prompts = [row.prompt for row in self.prompts] + [comparison.prompt for comparison in self.comparisons]
        if any(map(has_tools, prompts)):
            policy.encoder.template.add_tools()

        source: RolloutSource | OfflineSource
        if settings.is_online:
            source = RolloutSource(
                policy=policy,
                anchors=anchors,
                reward=proxy,
                prompts=self.prompts,
                settings=settings,
                seed=self.seed,
                bonus=Bonus(bonus, self.bonus_weight, self.bonus_is_required) if bonus else None,
                versions=self.versions,
                judges_in_background=self.judges_in_background,
                environment=environment,
            )
        else:
            reference = anchors.reference(settings)
            source = OfflineSource(policy, reference, self.comparisons, settings, self.seed, reporter, proxy)
        objective = make_objective(source)

        if settings.ptx:
            objective.corpus = policy.windows(self.corpus, settings.ptx.tokens, settings.ptx.max_tokens)
            token_count = sum(len(window.response) for window in objective.corpus)
            reporter.say(f"  Mixing in {token_count:,} tokens of text.")

        validator = self._validator(policy, anchors, proxy, gold, gold_environment)
        return train(objective, settings, validator, Checkpoints(self.folder, self.stored_type), reporter)

    def _load_policies(self, hardware: Hardware) -> tuple[Policy, Anchors]:
        """Load the policy to train, and only those frozen policies that the algorithm or gold will run."""
        settings = self.settings
        policy = Policy.load(
            self.start, self.sampling, hardware, trainable=settings.lora is None, defer=is_quantised(settings.lora)
        )
        # Without its adapters the policy is the round's start, which is the original only until one is promoted.
        start = policy.adapt(settings.lora, self.seed) if settings.lora else None
        # Stored answers are set against the reference, and so is an implicit reward.
        needs_reference = settings.method.uses_reference or settings.reads_votes
        if not needs_reference and not self.watch:
            return policy, Anchors(original=None, start=None)
        if self.start.identity == self.original.identity:
            original = start or self._load_frozen(self.original, hardware)
            return policy, Anchors(original=original, start=original)
        if start is None and settings.uses_start:
            start = self._load_frozen(self.start, hardware)
        original = self._load_frozen(self.original, hardware)
        return policy, Anchors(original=original, start=start)

    def _load_frozen(self, source: ModelSource, hardware: Hardware) -> Policy:
        """A policy that is only run. It is quantised if the trained one is."""
        quantised = is_quantised(self.settings.lora)
        policy = Policy.load(source, self.sampling, hardware, defer=quantised)
        if quantised:
            quantise_blocks(policy.model, hardware.precision)
        hardware.offload(policy.model)
        return policy

    def _validator(
        self,
        policy: Policy,
        anchors: Anchors,
        proxy: Scorer,
        gold: Scorer | Comparer | None,
        environment: Environment | None,
    ) -> Validator | None:
        """Build the validator, through which gold evaluates the policy during training. None with no gold judge."""
        watch = self.watch
        if not watch or not gold:
            return None
        assert anchors.original is not None
        return Validator(
            evaluator=GoldEvaluator(
                prompts=watch.prompts,
                judge=gold,
                original=anchors.original,
                guards=watch.guards,
                max_kl=self.settings.max_kl,
                environment=environment,
            ),
            proxy=proxy,
            start=anchors.start or policy,
            every=watch.every,
            patience=watch.patience,
            seed=watch.seed,
            warns_if_flat=self.settings.needs_reward,
        )
