"""On whose word a verdict rests."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

from rlhf_core.evaluation.statistics.intervals import Estimate
from rlhf_core.judges.capabilities import JudgeSettings

Authority = Literal["people", "checker", "checked_model", "unchecked_model"]  # from the firmest to the least firm
WORDS: dict[Authority, str] = {
    "people": "people",
    "checker": "a checker, which is code",
    "checked_model": "a model that was checked against people",
    "unchecked_model": "a model that was not checked against people",
}
FEWEST_VOTES = 20  # against which a model must have been set to count as checked


@dataclass(frozen=True)
class Word:
    authority: Authority
    agreement: Estimate | None = None  # of a checked model, with people

    @classmethod
    def of(cls, judge: JudgeSettings | None, agreement: Estimate | None = None) -> Self:
        """The word of a judge, whose `agreement` with people may have been measured. None is a plain function."""
        if judge and judge.asks_people:
            return cls("people")
        if judge is None or not judge.is_a_model:
            return cls("checker")
        if agreement and agreement.count >= FEWEST_VOTES:
            return cls("checked_model", agreement)
        return cls("unchecked_model")

    @property
    def rank(self) -> int:
        """Lower is firmer."""
        return get_args(Authority).index(self.authority)

    def __str__(self) -> str:
        sentence = f"This rests on the word of {WORDS[self.authority]}"
        if self.agreement is None:
            return f"{sentence}."
        doubt = "" if self.agreement.low > 0.5 else ", which chance could do"
        return f"{sentence}: it agreed with {self.agreement} of {self.agreement.count:,} votes{doubt}."
