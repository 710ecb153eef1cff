"""A judge of your own, in one file. Name it wherever a recipe takes a judge:

collect:
  judge: {kind: "brevity_judge.py:Brevity", most_words: 20}
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.judges.base import Request


@dataclass
class Brevity:
    """Likes an answer that says something in at most `most_words` words.

    The fields are the judge's keys in the recipe. They are checked against these types when the recipe is loaded.
    """

    most_words: int = 50

    def score(self, requests: Sequence[Request]) -> list[float]:
        """One number for each response of each request, in order. Higher is better."""
        return [self._score_answer(response) for request in requests for response in request.responses]

    def _score_answer(self, answer: str) -> float:
        words = len(answer.split())
        if words == 0:
            return 0.0  # or else training would learn to say nothing
        return min(1.0, self.most_words / words)
