"""A pairwise model as a judge: it reads two answers together, and says which is better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from rlhf_core.data.records import Prompt, Vote
from rlhf_core.judges.base import Request, vote_on_pair
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.pairwise import both_orders
from rlhf_core.runtime.reporter import SILENT, Reporter

PAIRS_PER_CALL = 64


@dataclass(frozen=True)
class _Pair:
    """Two responses of one request, by their indices."""

    request: int
    first: int
    second: int


@dataclass(frozen=True)
class PairwiseComparer:
    """Compares responses two at a time, showing the model each pair in both orders."""

    model: RewardModel

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """One vote on each pair of a request's responses. The votes need not agree with any one ranking."""
        requests = [request.side_by_side() for request in requests]
        pairs: list[_Pair] = []
        for index, request in enumerate(requests):
            pairs += [_Pair(index, first, second) for first, second in combinations(range(len(request.responses)), 2)]
        votes: list[list[Vote]] = [[] for _ in requests]
        for start in range(0, len(pairs), PAIRS_PER_CALL):
            reporter.progress("Comparing", start, len(pairs))
            batch = pairs[start : start + PAIRS_PER_CALL]
            for pair, vote in zip(batch, self._vote(batch, requests), strict=True):
                if vote:
                    votes[pair.request].append(vote)
        reporter.progress("Comparing", len(pairs), len(pairs))
        return [tuple(request_votes) for request_votes in votes]

    def _vote(self, pairs: Sequence[_Pair], requests: Sequence[Request]) -> list[Vote | None]:
        """One vote for each pair that fits. The winner is the response that scores higher when it is shown first."""
        prompts: list[Prompt] = []
        texts: list[str] = []
        for pair in pairs:
            request = requests[pair.request]
            prompts += [request.prompt, request.prompt]
            texts += both_orders(self.model, request.responses[pair.first], request.responses[pair.second])
        scores = self.model.raw_scores(prompts, texts)
        votes: list[Vote | None] = []
        for pair, in_order, swapped in zip(pairs, scores[::2], scores[1::2], strict=True):
            places = {pair.first: int(in_order < swapped), pair.second: int(swapped < in_order)}
            is_read = not math.isnan(in_order + swapped)
            votes.append(vote_on_pair(requests[pair.request], places, self.model.name) if is_read else None)
        return votes
