"""A reward model or classifier as a judge."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.judges.base import Request
from rlhf_core.reward.model import RewardModel


@dataclass(frozen=True)
class ModelScorer:
    """Gives normalised rewards or, with `raw`, the scores whose gaps are log-odds."""

    model: RewardModel
    raw: bool = False

    def score(self, requests: Sequence[Request]) -> list[float]:
        prompts = [request.prompt for request in requests for _ in request.responses]
        scores = self.model.raw_scores(prompts, [text for request in requests for text in request.responses])
        scoring = self.model.scoring
        return scores if self.raw else [(score - scoring.mean) / scoring.std for score in scores]
