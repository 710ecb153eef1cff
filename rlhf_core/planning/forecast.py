"""Forecasting the seconds of each stage of a round: its tokens, times the measured speeds of its models."""

import math
from dataclasses import dataclass

from rlhf_core.evaluation.assessment import KL_ANSWERS
from rlhf_core.evaluation.rewards.probes import PROBED_ANSWERS
from rlhf_core.planning.timing import Speed
from rlhf_core.policy.pacing import MEASURED_ANSWERS
from rlhf_core.policy.settings import ROLLOUTS_PER_GREEDY_ANSWER
from rlhf_core.recipe import Recipe
from rlhf_core.reward.hardening import share_hardened
from rlhf_core.reward.tournament import VARIANTS

UNTIMED = Speed(0.0, 0.0, 0.0)  # for a judge that is a function, a checker, a language model or people
# Hardening adds padded and repeated answers to the reward model's training. Probes test it on such answers.
TEXTS_FROM_HARDENING = 4.25  # for each comparison
TEXTS_FOR_A_VARIANT = 3.4  # in a tournament: itself and its spoiled copies. The few votes shown are not counted
TEXTS_FOR_A_PROBED_ANSWER = 10
# The loop penalty writes a quarter as many answers as a rollout, but a small batch saves less than that suggests.
LOOP_BATCH_COST = 0.5


@dataclass(frozen=True)
class Workload:
    """The sizes that come from the data and not from the recipe."""

    prompt_tokens: float  # of a typical prompt
    answer_tokens: float  # of a typical answer in training
    served_tokens: float  # of a typical whole answer, as gold sees it
    decodings: int  # 2 if the guards need greedy answers besides the served ones
    penalises_loops: bool
    validation_prompts: int  # on that side of the split
    test_prompts: int
    comparisons: int  # that exist before the round collects any
    is_tournament: bool  # whether the same few answers recur in those, and the longer mostly wins
    demonstrations: int
    policies_tested: int


@dataclass(frozen=True)
class Forecast:
    """A recipe's work and its models' speeds. Each method returns seconds."""

    recipe: Recipe
    work: Workload
    policy: Speed
    reward: Speed
    labeller: Speed  # the judge of collected answers
    gold: Speed
    by_variants: bool  # whether the reward model is hardened on a tournament's variants

    def seconds(self) -> dict[str, float]:
        """The seconds of each stage that the recipe has, in order. The test counts only its first batch of prompts."""
        stages = {
            "sft": self._fine_tuning(),
            "collect": self._collection(),
            "train-reward": self._reward(),
            "optimize": self._optimisation() / self.recipe.hardware.world_size,
            "test": self._test(),
        }
        return {stage: seconds for stage, seconds in stages.items() if seconds}

    @property
    def _exchange_tokens(self) -> float:
        """The tokens of a prompt and its answer together."""
        return self.work.prompt_tokens + self.work.answer_tokens

    @property
    def _gold_judges_training(self) -> bool:
        """Whether gold evaluates checkpoints during training. People are asked only in the test."""
        judge = self.recipe.gold_judge
        return judge is not None and not judge.asks_people

    def _answering(self, answers: int, group_size: int = 1) -> float:
        """Sampling that many answers. A prompt is read once for the `group_size` answers to it."""
        reading = self.work.prompt_tokens / group_size * self.policy.read
        writing = self.work.answer_tokens * self.policy.write
        return answers * (reading + writing)

    def _assessing(self, prompts: int) -> float:
        """Writing a whole answer to each prompt, which the original policy, gold and the reward then read."""
        tokens = self.work.prompt_tokens + self.work.served_tokens
        writing = self.work.prompt_tokens * self.policy.read + self.work.served_tokens * self.policy.write
        guarding = self.work.decodings * (writing + tokens * self.policy.read)
        scoring = tokens * (self.gold.read + self.reward.read)
        return prompts * (guarding + scoring) + self._answering(min(prompts, KL_ANSWERS))

    def _fine_tuning(self) -> float:
        sft = self.recipe.sft
        if sft is None:
            return 0.0
        answers = sft.epochs * self.work.demonstrations
        return answers * (self._exchange_tokens * self.policy.train + self.policy.update / sft.batch_size)

    def _collection(self) -> float:
        """Sampling the answers to collect votes on, and having the judge read them."""
        collect = self.recipe.collect
        if collect is None:
            return 0.0
        answers = collect.prompts * collect.responses
        labelling = answers * self._exchange_tokens * self.labeller.read
        return self._answering(answers, collect.responses) + labelling

    def _reward(self) -> float:
        """Training every reward model, measuring the reward, and trying best-of-n."""
        settings = self.recipe.reward
        split = self.recipe.split
        collect = self.recipe.collect
        collected = collect.prompts if collect else 0
        responses = collect.responses if collect else 2
        tokens = min(self._exchange_tokens, settings.max_length or math.inf)

        comparisons = self.work.comparisons + collected
        trained_on = self.work.comparisons * (1 - split.heldout - split.validation - split.test)
        trained_on += collected * (1 - split.heldout)
        texts_per_comparison: float = responses
        if self.by_variants:
            texts_per_comparison = VARIANTS * TEXTS_FOR_A_VARIANT * share_hardened(trained_on)
        elif settings.harden:
            texts_per_comparison += TEXTS_FROM_HARDENING * share_hardened(trained_on)
        steps = trained_on / settings.batch_size_for(int(trained_on))
        gradients = trained_on * texts_per_comparison * tokens * self.reward.train
        one_model = settings.epochs * (gradients + steps * self.reward.update)

        measured_texts = 2 * (comparisons - trained_on) * responses
        if self.recipe.optimize.needs_reward:
            measured_texts += PROBED_ANSWERS * TEXTS_FOR_A_PROBED_ANSWER
        measuring = measured_texts * tokens * self.reward.read
        return self._models_trained * one_model + measuring + self._best_of()

    @property
    def _models_trained(self) -> int:
        """How many reward models the round trains. With no reward to train, it may still train its gold judge."""
        settings = self.recipe.reward
        if settings.trains_a_model and self.recipe.optimize.needs_reward:
            return settings.ensemble if settings.members == "models" else 1
        judge = self.recipe.gold_judge
        return 1 if judge is not None and judge.is_trained_in_round else 0

    def _best_of(self) -> float:
        """Sampling several answers to a few prompts, which gold and the reward then score."""
        gold = self.recipe.gold
        if gold.best_of is None or not self._gold_judges_training or not self.recipe.optimize.needs_reward:
            return 0.0
        answers = min(gold.best_of_prompts, self.work.validation_prompts) * gold.best_of.answers
        scoring = answers * self._exchange_tokens * (self.gold.read + self.reward.read)
        return self._answering(answers, gold.best_of.answers) + scoring

    def _optimisation(self) -> float:
        """All the training steps, and gold's evaluations before and between them."""
        steps = self.recipe.optimize.steps
        gold = self.recipe.gold
        evaluations = math.ceil(steps / gold.every) + 1 if self._gold_judges_training else 0
        prompts = min(self.work.validation_prompts, gold.validation_prompts or gold.prompts)
        return steps * self._training_step() + evaluations * self._assessing(prompts)

    def _training_step(self) -> float:
        settings = self.recipe.optimize
        group_size = settings.answers_per_prompt
        tokens = settings.batch_size * (self.work.prompt_tokens / group_size + self.work.answer_tokens)
        one_epoch = tokens * self.policy.train + settings.minibatches * self.policy.update
        seconds = tokens * self.policy.read if settings.method.uses_reference else 0.0
        if not settings.is_online:  # it passes over its batch once
            return seconds + one_epoch

        scoring = settings.batch_size * self._exchange_tokens * self.reward.read
        seconds += self._answering(settings.batch_size, group_size) + scoring
        trained_models = 2 if settings.has_separate_critic else 1
        seconds += settings.epochs * one_epoch * trained_models
        if self.work.penalises_loops:
            served_tokens = settings.batch_size * self.work.served_tokens
            seconds += LOOP_BATCH_COST * served_tokens * self.policy.write
            greedy_share = 1 / max(group_size, ROLLOUTS_PER_GREEDY_ANSWER)
            seconds += greedy_share * served_tokens * (self.policy.read + self.policy.train)
        if settings.is_paced:  # a few answers are read before the update and after it
            seconds += 2 * MEASURED_ANSWERS * self._exchange_tokens * self.policy.read
        return seconds

    def _test(self) -> float:
        """Assessing each policy in the promotion test."""
        if self.recipe.gold_judge is None:
            return 0.0
        prompts = min(self.work.test_prompts, self.recipe.gold.prompts)
        return self.work.policies_tested * self._assessing(prompts)
