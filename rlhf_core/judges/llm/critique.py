"""Scores from a language model that first criticises the answer (Ankner et al. 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.console import say
from rlhf_core.errors import RlhfError
from rlhf_core.judges.base import Request
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.questions import LOWEST, read_score, scoring_question
from rlhf_core.judges.settings import CritiqueJudge

ENOUGH_TO_TELL = 4


@dataclass(frozen=True)
class CritiqueScorer:
    settings: CritiqueJudge
    asker: Asker

    def score(self, requests: Sequence[Request]) -> list[float]:
        """An answer with no readable score gets the lowest, so that confusing the judge never pays."""
        questions = [scoring_question(self.settings, r.prompt, text) for r in requests for text in r.responses]
        calls = [
            [self.asker.call(question, sample) for sample in range(self.settings.samples)] for question in questions
        ]
        replies, _ = self.asker.ask(call for own in calls for call in own)
        scores = [[value for call in own if (value := read_score(replies[call.key])) is not None] for own in calls]
        if len(scores) >= ENOUGH_TO_TELL and not any(scores):
            raise RlhfError(
                f"None of {len(replies)} replies of the judge {self.settings.model} ends in a score. Raise "
                f"`max_tokens`, or use a stronger model. One ends: {replies[calls[0][0].key][-80:]!r}"
            )
        if unreadable := scores.count([]):
            say(f"  The judge gave {unreadable} of {len(scores)} answers no readable score, so they get {LOWEST}.")
        return [fmean(own or [LOWEST]) for own in scores]
