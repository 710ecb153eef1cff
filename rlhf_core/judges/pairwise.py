"""A pairwise model as a judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from rlhf_core.data.records import Vote
from rlhf_core.judges.base import Request
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.pairwise import both_orders

PAIRS_PER_CALL = 64


@dataclass(frozen=True)
class PairwiseComparer:
    model: RewardModel

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """A vote on each pair. They need not agree with any one ranking."""
        pairs = [(at, *pair) for at, own in enumerate(requests) for pair in combinations(range(len(own.responses)), 2)]
        votes: list[tuple[Vote, ...]] = [() for _ in requests]
        for start in range(0, len(pairs), PAIRS_PER_CALL):
            reporter.progress("Comparing", start, len(pairs))
            part = pairs[start : start + PAIRS_PER_CALL]
            texts = [both_orders(self.model, requests[at].responses[i], requests[at].responses[j]) for at, i, j in part]
            prompts = [requests[at].prompt for at, _, _ in part for _ in range(2)]
            scores = self.model.raw_scores(prompts, [text for own in texts for text in own])
            for (at, i, j), first, second in zip(part, scores[::2], scores[1::2], strict=True):
                ranks = {i: int(first < second), j: int(second < first)}
                places = tuple(map(ranks.get, range(len(requests[at].responses))))
                votes[at] += (Vote(places, "model", self.model.name),)
        reporter.progress("Comparing", len(pairs), len(pairs))
        return votes
