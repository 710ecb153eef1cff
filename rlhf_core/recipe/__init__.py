"""The recipe: one YAML file, validated before anything loads."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from rlhf_core.credentials import remember_secrets
from rlhf_core.data.settings import PreferenceSettings, PromptSettings, Source, SplitSettings
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.environments.settings import EnvironmentSettings
from rlhf_core.errors import InputError, require_format
from rlhf_core.evaluation.rival_settings import StoredRival
from rlhf_core.evaluation.settings import GateSettings, GoldSettings
from rlhf_core.judges.llm_settings import ReviseSettings
from rlhf_core.judges.settings import (
    AnyScorer,
    CollectSettings,
    GoldJudge,
    HoldoutJudge,
    JudgeSettings,
    ScorerSettings,
)
from rlhf_core.models.settings import USUAL_ANSWER_TOKENS, PolicySettings, Sampling, StorageSettings, is_quantised
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.recipe.episodes import require_playable, with_own_reward_by_default
from rlhf_core.recipe.overrides import read_yaml, with_override
from rlhf_core.reward.settings import Blend, RewardTraining
from rlhf_core.settings import Location, Section, describe_errors, is_none, require_name

FORMAT = 1
ONLY_COMPARES = (
    "A pairwise model says which of two answers is better, and gives no score for one. Once "
    "`rlhf train-reward` has made it, it can be another recipe's `collect.judge` or `gold.judge`."
)


class BonusSettings(Section):
    """The `reward.bonus` section: a second scorer whose score is added to the reward."""

    judge: ScorerSettings = Field(description="This judge gives the bonus. It usually checks the answer's format.")
    weight: float = Field(0.1, description="Its score times this is added to each answer's reward.")


class RewardSettings(Blend, RewardTraining):
    """The `reward` section: a reward model to train, one that is trained already, or a judge in its place."""

    existing: Location | None = Field(None, alias="from", description="This trained reward model is used as it is.")
    label: str | None = Field(None, description="If `from` has several classes, this one is rewarded.")
    judge: ScorerSettings | None = Field(None, description="This judge's score is the reward, with no reward model.")
    ensemble: int = Field(1, ge=1, le=32, description="This many members are trained for each criterion.")
    members: Literal["models", "heads"] = Field("models", description="They are whole models, or heads on one trunk.")
    steps: PromptSettings | None = Field(None, description="A `process` model learns from these labelled steps.")
    bonus: BonusSettings | None = None
    gate: GateSettings = GateSettings()

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.model, self.existing, self.judge)) > 1:
            raise ValueError("give one of `model` (a base to train), `from` (a trained model) and `judge`.")
        if self.is_ensemble and not self.trains_a_model:
            raise ValueError("`ensemble` and `criteria` are trained here. Remove them, or `from` and `judge`.")
        if self.kind != "scalar" and (self.is_ensemble or not self.trains_a_model):
            raise ValueError(
                f"`kind: {self.kind}` trains one model. Remove it, or `ensemble`, `criteria`, `from` and `judge`."
            )
        if (self.kind == "process") != (self.steps is not None):
            raise ValueError("`kind: process` learns from the labelled steps in `steps`. Give both, or neither.")
        if self.combine != "mean" and self.ensemble == 1:
            raise ValueError(f"`combine: {self.combine}` does nothing with one member. Raise `ensemble`.")
        return self

    @property
    def is_ensemble(self) -> bool:
        """Whether the reward combines several members or criteria."""
        return self.ensemble > 1 or bool(self.criteria)

    def blend(self) -> Blend:
        """Only the keys that say how an ensemble's scores are combined."""
        return Blend(**{name: getattr(self, name) for name in Blend.model_fields})

    @property
    def trains_a_model(self) -> bool:
        """Whether the recipe trains its reward, and is not given one by `from` or `judge`."""
        return self.existing is None and self.judge is None

    def training(self) -> RewardTraining:
        """Only the keys that say how one reward model is trained."""
        return RewardTraining(**{name: getattr(self, name) for name in RewardTraining.model_fields})


class Schedule(Section):
    """The `schedule` section: when a deployed recipe runs its next round."""

    cron: str | None = Field(None, description="Rounds start by this, such as `0 3 * * 1` for Mondays at three.")
    every: int | None = Field(None, ge=10, description="Or else they start this many seconds apart.")
    timezone: str = Field("UTC", description="`cron` is read in this zone, such as `Europe/Oslo`.")

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if (self.cron is None) == (self.every is None):
            raise ValueError("give one of `cron` and `every`.")
        return self


class Recipe(Section):
    """A whole recipe. Each section checks its own keys, and this class checks that the sections fit together."""

    version: int = Field(FORMAT, ge=1, description="The recipe is written in this format.")
    name: str = Field(description="Versions and the ledger are stored under this name.")
    experiment: str | None = Field(
        None, min_length=1, max_length=250, description="Its runs go to this MLflow experiment, or else to `name`."
    )
    seed: int = Field(0, description="Sampling and training follow from this seed.")
    split_seed: int = Field(0, description="This seeds the split alone, so `seed` changes no test prompt.")
    rounds: int = Field(1, gt=0, description="`rlhf run` goes on until this many rounds are finished.")
    trust_remote_code: bool = Field(False, description="Models may run the Python code that comes with them.")
    policy: PolicySettings
    prompts: PromptSettings | None = None
    preferences: PreferenceSettings = PreferenceSettings()
    split: SplitSettings = SplitSettings()
    environment: EnvironmentSettings | None = Field(None, exclude_if=is_none)
    sft: SftSettings | None = None
    collect: CollectSettings | None = None
    revise: ReviseSettings | None = Field(None, description="A language model makes votes by rewriting answers.")
    reward: RewardSettings = RewardSettings()
    optimize: OptimizeSettings = OptimizeSettings()
    gold: GoldSettings = GoldSettings()
    approval: bool | tuple[str, ...] = Field(
        False, description="`true` has a person approve each promotion. A list names those who may."
    )
    hardware: HardwareSettings = HardwareSettings()
    storage: StorageSettings = StorageSettings()
    schedule: Schedule | None = None

    _name = field_validator("name")(require_name)

    @field_validator("approval")
    @classmethod
    def _someone_may_approve(cls, approval: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
        if approval == ():
            raise ValueError("the list is empty. Name who may approve, or write `true` or `false`.")
        return approval

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, values: Any) -> Any:
        return with_own_reward_by_default(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        if not self.optimize.needs_reward:
            self._require_votes_and_no_reward()
        if self.optimize.reads_votes and not self.has_votes:
            raise ValueError(
                f"`{self.optimize.algorithm_name}` learns from stored answers. Give `preferences.sources`."
            )
        if self.reward.bonus and not self.optimize.is_online:
            raise ValueError(
                f"`{self.optimize.algorithm_name}` samples nothing for `reward.bonus` to score. Remove it."
            )
        self._require_data()
        self._require_use_for_new_votes()
        self._require_usable_gold()
        require_playable(self.environment, self.gold, self.optimize, self.judges)
        if self.is_quantised and self.hardware.shards:
            raise ValueError("quantised weights cannot be sharded. Remove `lora.quantize`, or `hardware.strategy`.")
        if is_quantised(self.optimize.lora) and self.hardware.uses_a_server:
            raise ValueError("a server cannot be sent quantised weights. Remove `lora.quantize`, or the `generator`.")
        return self

    def _require_votes_and_no_reward(self) -> None:
        """Check a recipe whose algorithm learns straight from preferences, as DPO does."""
        algorithm = self.optimize.algorithm_name
        if not (self.learns_from_votes and self.has_votes):
            raise ValueError(
                f"`{algorithm}` learns from preferences and from no reward. Give `preferences.sources`, `collect` or "
                "`revise`, and none of `reward.from`, `reward.judge` and `reward.steps`."
            )
        keys_that_need_a_reward = {
            "reward.bonus": self.reward.bonus is not None,
            "reward.criteria": bool(self.reward.criteria),
            "reward.ensemble": self.reward.ensemble > 1,
            "optimize.length_penalty": bool(self.optimize.length_penalty),
            "collect.choose": self.collect is not None and self.collect.choose != "random",
        }
        for key, is_set in keys_that_need_a_reward.items():
            if is_set:
                raise ValueError(
                    f"`{key}` needs a reward, and `{algorithm}` has none. Remove it, or change the algorithm."
                )

    def _require_data(self) -> None:
        """Check that each stage that trains has something to learn from."""
        sft = self.sft
        if sft and not (sft.sources or sft.chosen or self.revise):
            raise ValueError("`sft` has nothing to learn. Give `sft.sources`, `sft.chosen: true` or `revise`.")
        if sft and sft.chosen and not self.preferences.sources:
            raise ValueError("`sft.chosen` takes the winners in `preferences.sources`, and there are none.")
        if self.learns_from_votes and not self.has_votes:
            raise ValueError(
                "there is no source of reward. Give `preferences.sources`, `collect`, `reward.from` or `reward.judge`. "
                f"For imported votes alone, list `{self.name}/preferences@latest` as a source."
            )
        if self.prompts is None and not self.preferences.sources:
            raise ValueError("there are no prompts. Give `prompts.source`, or `preferences.sources` to take them from.")

    def _require_use_for_new_votes(self) -> None:
        """Check that something learns from the votes that `collect` and `revise` pay for."""
        reward = self.reward
        if self.collect and reward.judge:
            raise ValueError("`reward.judge` learns nothing from `collect`. Remove it, or make its judge `gold.judge`.")
        if self.collect and reward.kind == "process":
            raise ValueError(
                "`kind: process` learns nothing from `collect`. Remove it, or make its judge `gold.judge`."
            )
        if self.revise and not (self.sft or self.learns_from_votes):
            raise ValueError("nothing learns from `revise`. Add `sft: {}`, or train the reward on preferences.")
        if self.revise and reward.criteria:
            raise ValueError("`revise` gives votes with no criterion, which `reward.criteria` leaves out. Remove one.")
        if self.collect and reward.criteria and self.collect.criterion not in reward.criteria:
            raise ValueError(f"`collect.criterion` must name one of `reward.criteria`: {', '.join(reward.criteria)}.")

    def _require_usable_gold(self) -> None:
        """Check that gold exists where it is needed, can be made, and is not the reward that it should check."""
        judge = self.gold_judge
        if judge is None:
            for key in ("suites", "retention", "benchmarks", "rivals", "confirm"):
                if getattr(self.gold, key):
                    raise ValueError(f"`gold.{key}` guards a promotion, which needs a judge. Give `gold.judge`.")
            return
        if self.gold.confirm and (judge.asks_people or judge == self.gold.confirm.judge):
            raise ValueError(
                "`gold.confirm` checks a cheaper judge's verdict. Give a model or a checker as `gold.judge`."
            )
        if judge.is_trained_in_round and not self.has_votes:
            raise ValueError("a `holdout` judge is trained on preferences. Give `preferences.sources` or `collect`.")
        reward_prefixes = (f"{self.name}/reward:", f"{self.name}/reward@")
        if judge.classifier and judge.classifier.startswith(reward_prefixes):
            raise ValueError(
                f"{judge.classifier} is this recipe's own reward, so it cannot be gold. Give another judge."
            )

    @property
    def gold_judge(self) -> GoldJudge | None:
        """The judge that decides promotion: `gold.judge`, else the collection judge, else `holdout` if it has votes."""
        if self.gold.judge:
            return self.gold.judge
        if self.collect:
            return self.collect.judge
        return HoldoutJudge() if self.has_votes else None

    @property
    def gold_environment(self) -> EnvironmentSettings | None:
        """The environment in which gold sees policies play."""
        if self.environment and self.gold.user:
            return self.environment.model_copy(update={"user": self.gold.user})
        return self.environment

    @property
    def people_who_test(self) -> JudgeSettings | None:
        """The judge that is people and has the last word on a candidate, as gold or to confirm it, if there is one."""
        judge = self.gold.confirm.judge if self.gold.confirm else self.gold_judge
        return judge if judge and judge.asks_people else None

    @property
    def most_test_prompts(self) -> int:
        """The most prompts that a promotion test may use. People are asked only once, unless the recipe allows more."""
        if self.gold.max_prompts:
            return self.gold.max_prompts
        judge = self.gold_judge
        if judge is not None and judge.asks_people:
            return self.gold.prompts
        return 8 * self.gold.prompts

    def require_a_reward(self) -> None:
        """Raise InputError if the recipe's reward model gives no scores, so that no policy can be trained on it."""
        if self.reward.kind == "pairwise":
            algorithm = self.optimize.algorithm_name
            raise InputError(f"`reward.kind: pairwise` cannot be optimised against by `{algorithm}`. {ONLY_COMPARES}")

    @property
    def is_quantised(self) -> bool:
        """Whether any model is trained by QLoRA."""
        return any(map(is_quantised, (self.optimize.lora, self.reward.lora, self.sft.lora if self.sft else None)))

    @property
    def has_votes(self) -> bool:
        """Whether the recipe reads preferences or makes them."""
        return bool(self.preferences.sources or self.collect or self.revise)

    @property
    def learns_from_votes(self) -> bool:
        """Whether a reward model, or else the policy itself, is trained on the round's preferences."""
        return self.reward.trains_a_model and self.reward.kind != "process"

    @property
    def sources(self) -> list[Source]:
        """Every file or data set that the recipe reads."""
        sources = [
            *self.preferences.sources,
            self.prompts,
            *self.reward.gate.benchmarks.values(),
            *self.gold.suites.values(),
            self.gold.retention,
            *(rival.source for rival in self.gold.rivals.values() if isinstance(rival, StoredRival)),
            *(self.sft.sources if self.sft else ()),
            self.reward.steps,
            self.optimize.ptx,
        ]
        return [source for source in sources if source is not None]

    @property
    def scorers(self) -> dict[str, AnyScorer]:
        """The judges that must give a score to each answer, by their keys in the recipe."""
        scorers: dict[str, AnyScorer] = {}
        if self.reward.judge:
            scorers["reward.judge"] = self.reward.judge
        if self.reward.bonus:
            scorers["reward.bonus.judge"] = self.reward.bonus.judge
        for name, suite in self.gold.suites.items():
            scorers[f"gold.suites.{name}.judge"] = suite.judge
        return scorers

    @property
    def judges(self) -> dict[str, JudgeSettings]:
        """Every judge that the recipe uses, by its key in the recipe."""
        judges: dict[str, JudgeSettings] = {}
        if self.collect:
            judges["collect.judge"] = self.collect.judge
        if self.gold_judge:
            judges["gold.judge"] = self.gold_judge
        if self.gold.confirm:
            judges["gold.confirm.judge"] = self.gold.confirm.judge
        judges.update(self.scorers)
        return judges

    @property
    def served_tokens(self) -> int:
        """The length of a served answer, for estimates that are made before any has been measured."""
        return self.policy.serving.max_new_tokens or max(USUAL_ANSWER_TOKENS, self.sampling.max_new_tokens)

    @property
    def sampling(self) -> Sampling:
        """How the policy answers, as far as the recipe says. A round settles the rest: see `Setup.sampling`."""
        policy_keys = self.policy.model_dump(exclude={"model"})
        cap = self.optimize.max_new_tokens or USUAL_ANSWER_TOKENS
        return Sampling(**policy_keys, max_new_tokens=cap, temperature=self.optimize.temperature)


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a recipe file. `overrides` are `a.b=value`, with the value in YAML."""
    values = read_yaml(path, "recipe")
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe. It needs keys such as `name` and `policy`.")
    for override in overrides:
        values = with_override(values, override)
    remember_secrets(values)
    if isinstance(values.get("version"), int):
        require_format(values["version"], FORMAT, str(path))
    context = {"folder": path.resolve().parent, "overrides": [os.path.expandvars(text) for text in overrides]}
    try:
        return Recipe.model_validate(values, context=context)
    except ValidationError as error:
        raise InputError(f"{path}: {describe_errors(error)}") from None
