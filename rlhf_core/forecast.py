"""The seconds of each stage of a round: its tokens, times the measured speeds of its models."""

import math
from dataclasses import dataclass

from rlhf_core.evaluation.probes import PROBED_ANSWERS
from rlhf_core.judges.settings import HoldoutJudge, HumanJudge
from rlhf_core.policy.pacing import MEASURED_ANSWERS
from rlhf_core.recipe import Recipe
from rlhf_core.reward.hardening import share_hardened
from rlhf_core.timing import Speed

UNTIMED = Speed(0.0, 0.0, 0.0)  # a function, a checker, a language model or people
TEXTS_FROM_HARDENING = 2.25  # for each comparison
TEXTS_FOR_A_PROBED_ANSWER = 10


@dataclass(frozen=True)
class Workload:
    """The sizes that come from the data and not from the recipe."""

    prompt_tokens: float
    answer_tokens: float
    validation_prompts: int  # on that side of the split
    test_prompts: int
    comparisons: int  # that exist before the round collects any
    demonstrations: int
    policies_tested: int


@dataclass(frozen=True)
class Forecast:
    recipe: Recipe
    work: Workload
    policy: Speed
    reward: Speed
    labeller: Speed
    gold: Speed

    def seconds(self) -> dict[str, float]:
        """For the stages that the recipe has, in their order. The test is its first look."""
        recipe = self.recipe
        stages = {
            "sft": self._fine_tuning(),
            "collect": self._collection(),
            "train-reward": self._reward(),
            "optimize": self._optimisation() / recipe.hardware.world_size,
            "test": self._test(),
        }
        return {stage: seconds for stage, seconds in stages.items() if seconds}

    @property
    def _tokens(self) -> float:
        return self.work.prompt_tokens + self.work.answer_tokens

    def _answering(self, answers: int, group: int = 1) -> float:
        """A prompt is read once for the `group` of answers to it."""
        reading = self.work.prompt_tokens / group * self.policy.read
        return answers * (reading + self.work.answer_tokens * self.policy.write)

    def _assessing(self, prompts: int) -> float:
        """One answer each, read by the original policy, by gold and by the reward."""
        reading = self.policy.read + self.gold.read + self.reward.read
        return self._answering(prompts) + prompts * self._tokens * reading

    def _fine_tuning(self) -> float:
        if (sft := self.recipe.sft) is None:
            return 0.0
        answers = sft.epochs * self.work.demonstrations
        return answers * (self._tokens * self.policy.train + self.policy.update / sft.batch_size)

    def _collection(self) -> float:
        if (collect := self.recipe.collect) is None:
            return 0.0
        answers = collect.prompts * collect.responses
        return self._answering(answers, collect.responses) + answers * self._tokens * self.labeller.read

    def _reward(self) -> float:
        """Training every model, measuring the reward, and best-of-n."""
        recipe, split = self.recipe, self.recipe.split
        collect, settings = recipe.collect, recipe.reward
        comparisons = self.work.comparisons + (collect.prompts if collect else 0)
        responses = collect.responses if collect else 2
        trained_on = self.work.comparisons * (1 - split.heldout - split.validation - split.test)
        trained_on += collect.prompts * (1 - split.heldout) if collect else 0

        texts = responses + TEXTS_FROM_HARDENING * settings.harden * share_hardened(trained_on)
        tokens = min(self._tokens, settings.max_length)
        steps = trained_on / settings.batch_size_for(int(trained_on))
        one_model = settings.epochs * (trained_on * texts * tokens * self.reward.train + steps * self.reward.update)
        models = settings.ensemble if settings.members == "models" else 1
        if not (settings.is_trained and recipe.optimize.needs_reward):
            models = int(isinstance(recipe.gold_judge, HoldoutJudge))

        measured = 2 * (comparisons - trained_on) * responses
        measured += PROBED_ANSWERS * TEXTS_FOR_A_PROBED_ANSWER * recipe.optimize.needs_reward
        return models * one_model + measured * tokens * self.reward.read + self._best_of()

    def _best_of(self) -> float:
        gold = self.recipe.gold
        if gold.best_of is None or not self._is_watched or not self.recipe.optimize.needs_reward:
            return 0.0
        answers = min(gold.best_of_prompts, self.work.validation_prompts) * gold.best_of.answers
        scoring = answers * self._tokens * (self.gold.read + self.reward.read)
        return self._answering(answers, gold.best_of.answers) + scoring

    @property
    def _is_watched(self) -> bool:
        return self.recipe.gold_judge is not None and not isinstance(self.recipe.gold_judge, HumanJudge)

    def _optimisation(self) -> float:
        settings, gold = self.recipe.optimize, self.recipe.gold
        group = settings.answers_per_prompt
        tokens = settings.batch_size * (self.work.prompt_tokens / group + self.work.answer_tokens)
        updates = tokens * self.policy.train + settings.minibatches * self.policy.update
        step = tokens * self.policy.read * settings.uses_reference
        if settings.needs_reward:
            step += self._answering(settings.batch_size, group) + settings.batch_size * self._tokens * self.reward.read
            step += settings.epochs * updates * (2 if settings.has_separate_critic else 1)
            step += 2 * MEASURED_ANSWERS * self._tokens * self.policy.read * settings.is_paced
        else:
            step += updates
        evaluations = (math.ceil(settings.steps / gold.every) + 1) * self._is_watched
        prompts = min(self.work.validation_prompts, gold.validation_prompts or gold.prompts)
        return settings.steps * step + self._assessing(evaluations * prompts)

    def _test(self) -> float:
        if self.recipe.gold_judge is None:
            return 0.0
        gold = self.recipe.gold
        prompts = min(self.work.test_prompts, gold.prompts)
        return self.work.policies_tested * self._assessing(prompts)
