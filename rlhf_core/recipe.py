"""The recipe: one YAML file, validated before anything loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from rlhf_core.data.settings import PreferenceSettings, PromptSettings, Source, SplitSettings
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import InputError, brief, require_format
from rlhf_core.evaluation.settings import GateSettings, GoldSettings
from rlhf_core.judges.settings import (
    Automatic,
    CollectSettings,
    GoldJudge,
    HoldoutJudge,
    HumanJudge,
    ModelJudge,
    ReviseSettings,
    ScorerSettings,
    Scoring,
)
from rlhf_core.models.settings import PolicySettings, Sampling
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.reward.settings import Blend, RewardTraining
from rlhf_core.settings import Location, Section, describe_errors, require_name

FORMAT = 1
ONLY_COMPARES = (
    "A pairwise model says which of two answers is better, and gives no score for one. Once "
    "`rlhf train-reward` has made it, it can be another recipe's `collect.judge` or `gold.judge`."
)


class BonusSettings(Section):
    judge: ScorerSettings = Field(description="Usually a checker of the answer's format.")
    weight: float = Field(0.1, description="Its score times this is added to each answer's reward.")


class RewardSettings(Blend, RewardTraining):
    existing: Location | None = Field(None, alias="from", description="A trained reward model, used and not trained.")
    label: str | None = Field(None, description="With `from` and several classes, the one to reward.")
    judge: ScorerSettings | None = Field(None, description="A scorer that is the reward, with no reward model.")
    ensemble: int = Field(1, ge=1, le=32, description="Members trained, for each criterion.")
    members: Literal["models", "heads"] = Field("models", description="Separate models, or heads on one trunk.")
    steps: PromptSettings | None = None
    bonus: BonusSettings | None = None
    gate: GateSettings = GateSettings()

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.model, self.existing, self.judge)) > 1:
            raise ValueError("give one of `model` (a base to train), `from` (a trained model) and `judge`.")
        if self.is_ensemble and not self.is_trained:
            raise ValueError("`ensemble` and `criteria` are trained here. Remove them, or `from` and `judge`.")
        if self.kind != "scalar" and (self.is_ensemble or not self.is_trained):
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
        return self.ensemble > 1 or bool(self.criteria)

    def blend(self) -> Blend:
        return Blend(**{name: getattr(self, name) for name in Blend.model_fields})

    @property
    def is_trained(self) -> bool:
        return self.existing is None and self.judge is None

    def training(self) -> RewardTraining:
        return RewardTraining(**{name: getattr(self, name) for name in RewardTraining.model_fields})


class Schedule(Section):
    cron: str | None = Field(None, description="Such as `0 3 * * 1`, for Mondays at three.")
    every: int | None = Field(None, ge=10, description="Seconds between rounds, instead.")
    timezone: str = Field("UTC", description="Of `cron`, such as `Europe/Oslo`.")

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if (self.cron is None) == (self.every is None):
            raise ValueError("give one of `cron` and `every`.")
        return self


class Recipe(Section):
    version: int = Field(FORMAT, ge=1, description="The recipe format.")
    name: str = Field(description="Names the versions and the ledger.")
    experiment: str | None = Field(None, min_length=1, max_length=250, description="In MLflow. Default: `name`.")
    seed: int = Field(0, description="Of sampling and training.")
    split_seed: int = Field(0, description="Of the split alone, so that seeds share their test prompts.")
    rounds: int = Field(1, gt=0, description="Rounds that `rlhf run` finishes.")
    trust_remote_code: bool = Field(False, description="Lets its models run the Python code that comes with them.")
    policy: PolicySettings
    prompts: PromptSettings | None = None
    preferences: PreferenceSettings = PreferenceSettings()
    split: SplitSettings = SplitSettings()
    sft: SftSettings | None = None
    collect: CollectSettings | None = None
    revise: ReviseSettings | None = None
    reward: RewardSettings = RewardSettings()
    optimize: OptimizeSettings = OptimizeSettings()
    gold: GoldSettings = GoldSettings()
    hardware: HardwareSettings = HardwareSettings()
    schedule: Schedule | None = None

    _name = field_validator("name")(require_name)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        has_votes, reward, sft = self.has_votes, self.reward, self.sft
        if not self.optimize.needs_reward:
            self._require_no_reward()
        if sft and not (sft.sources or sft.chosen or self.revise):
            raise ValueError("`sft` has nothing to learn. Give `sft.sources`, `sft.chosen: true` or `revise`.")
        if sft and sft.chosen and not self.preferences.sources:
            raise ValueError("`sft.chosen` takes the winners in `preferences.sources`, and there are none.")
        if self.learns_from_votes and not has_votes:
            raise ValueError(
                "there is no source of reward. Give `preferences.sources`, `collect`, `reward.from` or `reward.judge`. "
                f"For imported votes alone, list `{self.name}/preferences@latest` as a source."
            )
        if self.prompts is None and not self.preferences.sources:
            raise ValueError("there are no prompts. Give `prompts.source`, or `preferences.sources` to take them from.")
        if self.collect and self.reward.judge:
            raise ValueError("`reward.judge` learns nothing from `collect`. Remove it, or make its judge `gold.judge`.")
        if self.collect and reward.kind == "process":
            raise ValueError(
                "`kind: process` learns nothing from `collect`. Remove it, or make its judge `gold.judge`."
            )
        if self.revise and not (sft or self.learns_from_votes):
            raise ValueError("nothing learns from `revise`. Add `sft: {}`, or train the reward on preferences.")
        if self.revise and reward.criteria:
            raise ValueError("`revise` gives votes with no criterion, which `reward.criteria` leaves out. Remove one.")
        if isinstance(self.gold.judge, HoldoutJudge) and not has_votes:
            raise ValueError("a `holdout` judge is trained on preferences. Give `preferences.sources` or `collect`.")
        if self.collect and self.reward.criteria and self.collect.criterion not in self.reward.criteria:
            raise ValueError(
                f"`collect.criterion` must name one of `reward.criteria`: {', '.join(self.reward.criteria)}."
            )
        if (self.gold.suites or self.gold.retention) and self.gold_judge is None:
            raise ValueError(
                "`gold.suites` and `gold.retention` guard a promotion, which needs a judge. Give `gold.judge`."
            )
        gold, own = self.gold_judge, (f"{self.name}/reward:", f"{self.name}/reward@")
        if isinstance(gold, ModelJudge) and gold.model.startswith(own):
            raise ValueError(f"{gold.model} is this recipe's own reward, so it cannot be gold. Give another judge.")
        return self

    def _require_no_reward(self) -> None:
        if not (self.learns_from_votes and self.has_votes):
            raise ValueError(
                "`dpo` learns from preferences and from no reward. Give `preferences.sources`, `collect` or "
                "`revise`, and none of `reward.from`, `reward.judge` and `reward.steps`."
            )
        given = {
            "reward.bonus": self.reward.bonus,
            "reward.criteria": self.reward.criteria,
            "reward.ensemble": self.reward.ensemble > 1,
            "optimize.length_penalty": self.optimize.length_penalty,
            "collect.choose": self.collect and self.collect.choose != "random",
        }
        if key := next((key for key, value in given.items() if value), None):
            raise ValueError(f"`{key}` needs a reward, and `dpo` has none. Remove it, or change the algorithm.")

    @property
    def gold_judge(self) -> GoldJudge | None:
        if self.gold.judge or self.collect:
            return self.gold.judge or (self.collect.judge if self.collect else None)
        return HoldoutJudge() if self.has_votes else None

    @property
    def most_test_prompts(self) -> int:
        """People are asked for no further look unless the recipe allows it."""
        return self.gold.max_prompts or self.gold.prompts * (1 if isinstance(self.gold_judge, HumanJudge) else 8)

    def require_a_reward(self) -> None:
        if self.reward.kind == "pairwise":
            raise InputError(
                f"`reward.kind: pairwise` cannot be optimised against by `{self.optimize.algorithm}`. {ONLY_COMPARES}"
            )

    @property
    def has_votes(self) -> bool:
        return bool(self.preferences.sources or self.collect or self.revise)

    @property
    def learns_from_votes(self) -> bool:
        """Whether a reward model, or else DPO, is trained on the round's preferences."""
        return self.reward.is_trained and self.reward.kind != "process"

    @property
    def sources(self) -> list[Source]:
        """Every file or data set that it reads."""
        gold, benchmarks = self.gold, self.reward.gate.benchmarks.values()
        named = [*self.preferences.sources, self.prompts, *benchmarks, *gold.suites.values(), gold.retention]
        named += [*(self.sft.sources if self.sft else ()), self.reward.steps, self.optimize.ptx]
        return [source for source in named if source is not None]

    @property
    def scorers(self) -> dict[str, Scoring]:
        """The judges that must give a score to each answer, by their keys."""
        found = {"reward.judge": self.reward.judge, "reward.bonus.judge": self.reward.bonus and self.reward.bonus.judge}
        found |= {f"gold.suites.{name}.judge": suite.judge for name, suite in self.gold.suites.items()}
        return {key: judge for key, judge in found.items() if judge}

    @property
    def judges(self) -> dict[str, object]:
        """All of them, by their keys."""
        found = {"collect.judge": self.collect and self.collect.judge, "gold.judge": self.gold_judge}
        return {key: judge for key, judge in (found | self.scorers).items() if judge}

    @property
    def sampling(self) -> Sampling:
        own = self.policy.model_dump(exclude={"model"})
        return Sampling(**own, max_new_tokens=self.optimize.max_new_tokens, temperature=self.optimize.temperature)


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """`overrides` are `a.b=value`, with the value in YAML."""
    if not isinstance(values := _read(path, "recipe"), dict):
        raise InputError(f"{path} is not a recipe. It needs keys such as `name` and `policy`.")
    for override in overrides:
        values = _overridden(values, override)
    if isinstance(values.get("version"), int):
        require_format(values["version"], FORMAT, str(path))
    try:
        return Recipe.model_validate(values, context={"folder": path.resolve().parent, "overrides": overrides})
    except ValidationError as error:
        raise InputError(f"{path}: {describe_errors(error)}") from None


def load_judge_file(path: Path) -> Automatic:
    """A file with the keys of one judge, as they stand in a recipe."""
    context = {"folder": path.resolve().parent, "overrides": ()}
    try:
        return TypeAdapter(Automatic).validate_python(_read(path, "judge"), context=context)
    except ValidationError as error:
        raise InputError(f"{path}: {describe_errors(error)}") from None


def _read(path: Path, what: str) -> Any:
    try:
        return parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except (OSError, UnicodeError) as error:
        raise InputError(f"The {what} {path} cannot be read ({brief(error)}). Give a UTF-8 YAML file.") from error


def _overridden(values: dict[str, Any], override: str) -> dict[str, Any]:
    """Sections on the way are copied: through a YAML anchor, one may stand in two places."""
    key, equals, text = override.partition("=")
    *sections, last = key.strip().split(".")
    if not equals or not all([*sections, last]):
        raise InputError(f"--set {override} is not of the form a.b=value.")
    section = values = dict(values)
    for name in sections:
        if not isinstance(inner := section.get(name) or {}, dict):
            raise InputError(f"--set {override}: `{name}` is a value and has no keys.")
        section[name] = dict(inner)
        section = section[name]
    section[last] = parse_yaml(text, f"--set {override}")
    return values


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid YAML ({brief(error)}).") from error
