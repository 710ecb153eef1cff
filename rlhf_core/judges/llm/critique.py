"""Scores from a language model that first criticises the answer (Ankner et al. 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from rlhf_core.errors import RlhfError
from rlhf_core.judges.base import Request, Score, mean_score, one_by_one
from rlhf_core.judges.llm.asking import Asker, Call
from rlhf_core.judges.llm.questions import read_score, scoring_question
from rlhf_core.judges.llm_settings import CritiqueJudge
from rlhf_core.runtime.console import say

# If this many answers or more all get no readable score, the fault is the judge's and not the answers'.
UNREADABLE_ANSWERS_TO_FAIL = 4


@dataclass(frozen=True)
class CritiqueScorer:
    """Asks a language model to criticise each answer and score it from 1 to 10, `samples` times."""

    settings: CritiqueJudge
    asker: Asker

    def score(self, requests: Sequence[Request]) -> list[Score]:
        """The mean of each answer's readable scores. With none, the judge abstains."""
        calls_by_answer = [self._calls(request) for request in one_by_one(requests)]
        replies = self.asker.ask(chain.from_iterable(calls_by_answer)).by_key
        scores_by_answer = [_readable_scores(calls, replies) for calls in calls_by_answer]
        answers = len(scores_by_answer)
        unreadable = scores_by_answer.count([])
        if answers >= UNREADABLE_ANSWERS_TO_FAIL and unreadable == answers:
            first_reply = replies[calls_by_answer[0][0].key]
            raise RlhfError(
                f"None of {len(replies)} replies of the judge {self.settings.model} ends in a score. Raise "
                f"`max_tokens`, or use a stronger model. One ends: {first_reply[-80:]!r}"
            )
        if unreadable:
            say(f"  The judge gave {unreadable} of {answers} answers no readable score, so they are left out.")
        return [mean_score(scores) for scores in scores_by_answer]

    def _calls(self, request: Request) -> list[Call]:
        """One call for each sample of the answer's score."""
        question = scoring_question(self.settings, request.prompt, *request.responses)
        return [self.asker.call(question, sample) for sample in range(self.settings.samples)]


def _readable_scores(calls: Sequence[Call], replies: dict[str, str]) -> list[float]:
    scores = [read_score(replies[call.key]) for call in calls]
    return [score for score in scores if score is not None]
