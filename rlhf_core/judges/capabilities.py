"""What any judge's settings can say about it, so that other code need not ask which kind of judge it has."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from rlhf_core.settings import Section


@dataclass(frozen=True)
class LocalModel:
    """A model that a judge holds in memory."""

    name: str
    is_policy: bool  # a model that generates text, and not a classifier


@dataclass(frozen=True)
class JudgeCost:
    """How much work a judge is given, such as 6,000 "calls" or 500 "votes by people"."""

    count: int
    unit: str


class JudgeSettings(Section):
    """What the rest of the code may ask about a judge without loading it. The defaults describe a cheap scorer."""

    if TYPE_CHECKING:
        kind: str  # each kind declares it as a field

    sees_reasoning: bool = Field(False, description="The judge also reads what comes before the answer.")

    asks_people: ClassVar[bool] = False
    is_trained_in_round: ClassVar[bool] = False  # so it cannot be identified or loaded until the round has trained it
    runs_a_policy: ClassVar[bool] = False  # it scores by a trained policy's log-probabilities

    @property
    def part_judges(self) -> "dict[str, JudgeSettings]":
        """The judges of which this one is the sum, by their names."""
        return {}

    @property
    def asks_a_language_model(self) -> bool:
        """Whether each verdict costs calls."""
        return any(part.asks_a_language_model for part in self.part_judges.values())

    @property
    def applies_to_every_answer(self) -> bool:
        """Whether a missing score means that the judge failed. A user's function may instead mean "does not apply"."""
        return self.asks_a_language_model or bool(self.local_models)

    @property
    def is_a_model(self) -> bool:
        """Whether a learned model gives its verdicts, and not people or code."""
        return self.asks_a_language_model or self.is_trained_in_round or bool(self.local_models)

    @property
    def may_prefer_longer(self) -> bool:
        """Whether its verdict stands even if the winner is the longer answer, as a checker's or a person's does."""
        parts = self.part_judges.values()
        return bool(parts) and all(part.may_prefer_longer for part in parts)

    @property
    def reads_own_reward(self) -> bool:
        """Whether its score holds the reward that the environment gives."""
        return any(part.reads_own_reward for part in self.part_judges.values())

    @property
    def reads_rows(self) -> bool:
        """Whether `check_judge` needs the prompts' rows."""
        return any(part.reads_rows for part in self.part_judges.values())

    @property
    def runs_in_background(self) -> bool:
        """Whether it can score in a thread, beside training. A local model would compete for the device."""
        return not self.local_models and all(part.runs_in_background for part in self.part_judges.values())

    @property
    def reads_reasoning(self) -> bool:
        """Whether the judge is shown a reply's reasoning as well as its answer."""
        return self.sees_reasoning

    @property
    def classifier(self) -> str | None:
        """The name of the reward model or classifier that this judge is."""
        return None

    @property
    def trained_model(self) -> str | None:
        """The name of the reward model, classifier or policy whose training gives the scores."""
        return None

    @property
    def base_model(self) -> str | None:
        """The name of the model from which the round trains this judge, if the recipe gives one."""
        return None

    @property
    def named_model(self) -> str | None:
        """The value of the judge's `model` key, whatever that means for its kind."""
        model = getattr(self, "model", None)
        return model if isinstance(model, str) else None

    @property
    def local_models(self) -> list[LocalModel]:
        """The models that the judge holds in memory, for estimating whether a round fits."""
        return [model for part in self.part_judges.values() for model in part.local_models]

    @property
    def call_limit(self) -> int | None:
        """The most calls to a language model that the judge may make in a round. None is no limit."""
        return None

    def calls_to_compare(self, responses: int) -> int:
        """The calls to a language model that comparing this many responses to one prompt takes."""
        return 0

    @property
    def calls_to_score(self) -> int:
        """The calls to a language model that scoring one answer takes."""
        return sum(part.calls_to_score for part in self.part_judges.values())

    def cost(self, comparisons: int, responses: int, answers: int) -> JudgeCost:
        """The cost of a job: `comparisons` of `responses` each for a comparer, or `answers` for a scorer."""
        if self.calls_to_score:
            return JudgeCost(answers * self.calls_to_score, "calls")
        return JudgeCost(answers, "answers scored")
