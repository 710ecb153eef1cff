"""A reward model or classifier as a scorer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.data.transcripts import Answer
from rlhf_core.judges.base import Comparer, Request, Score, Scorer, all_responses, one_by_one
from rlhf_core.reward.ensemble import Ensemble
from rlhf_core.reward.model import RewardModel


@dataclass(frozen=True)
class ModelScorer:
    """Scores with a reward model: normalised rewards or, with `raw`, the scores whose gaps are log-odds."""

    model: RewardModel | Ensemble
    raw: bool = False

    def score(self, requests: Sequence[Request]) -> list[Score]:
        """It abstains on a text that the model cannot read whole."""
        prompts = _prompt_of_each_response(requests)
        responses = all_responses(requests)
        scores = self.model.raw_scores(prompts, responses) if self.raw else self.model.rewards(prompts, responses)
        return [None if math.isnan(score) else score for score in scores]


def reward_model_of(judge: Scorer | Comparer | None) -> RewardModel | Ensemble | None:
    """The reward model with which a loaded judge scores. None for any other judge, a pairwise model included."""
    return judge.model if isinstance(judge, ModelScorer) else None


def member_scores(scorer: Scorer, requests: Sequence[Request]) -> np.ndarray:
    """The raw scores of each member of an ensemble, as [members, responses]. Any other scorer is one member.

    An abstention is NaN.
    """
    model = reward_model_of(scorer)
    if model is None:
        return np.array([scorer.score(requests)], dtype=float)
    return model.member_scores(_prompt_of_each_response(requests), all_responses(requests))


def member_disagreement(scorer: Scorer | None, rows: Sequence[PromptRow], answers: Sequence[Answer]) -> list[float]:
    """For one response to each prompt, how far an ensemble's members differ. Empty for any other scorer."""
    model = reward_model_of(scorer)
    if not isinstance(model, Ensemble):
        return []
    requests = [Request.of(row.prompt, [answer], row.extra) for row, answer in zip(rows, answers, strict=True)]
    return np.nan_to_num(model.disagreement(_prompt_of_each_response(requests), all_responses(requests))).tolist()


def _prompt_of_each_response(requests: Sequence[Request]) -> list[Prompt]:
    return [request.prompt for request in one_by_one(requests)]
