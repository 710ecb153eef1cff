"""A reward model or classifier as a judge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.judges.base import Request, Scorer
from rlhf_core.reward.ensemble import Ensemble
from rlhf_core.reward.model import RewardModel


@dataclass(frozen=True)
class ModelScorer:
    """Gives normalised rewards or, with `raw`, the scores whose gaps are log-odds."""

    model: RewardModel | Ensemble
    raw: bool = False

    def score(self, requests: Sequence[Request]) -> list[float]:
        return (self.model.raw_scores if self.raw else self.model.rewards)(*_flat(requests))

    def opinions(self, requests: Sequence[Request]) -> np.ndarray:
        """[members, responses], raw."""
        return self.model.member_scores(*_flat(requests))


def member_disagreement(scorer: Scorer | None, rows: Sequence[PromptRow], responses: Sequence[str]) -> list[float]:
    """For one response to each prompt, how far an ensemble's members differ. Empty for any other scorer."""
    if isinstance(scorer, ModelScorer) and isinstance(scorer.model, Ensemble):
        return scorer.model.disagreement([row.prompt for row in rows], responses)
    return []


def _flat(requests: Sequence[Request]) -> tuple[list[Prompt], list[str]]:
    return [r.prompt for r in requests for _ in r.responses], [text for r in requests for text in r.responses]
