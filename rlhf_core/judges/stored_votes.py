"""Votes that were given earlier, as a judge: it repeats them on the same pairs, and abstains on all others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from rlhf_core.data.records import Comparison, Prompt, Response, Vote
from rlhf_core.data.transcripts import Answer, answer_in, as_response
from rlhf_core.judges.base import Request
from rlhf_core.runtime.reporter import SILENT, Reporter


class StoredVotes:
    def __init__(self, comparisons: Iterable[Comparison]) -> None:
        # By the prompt and two answers, in both orders: the votes, each as one on just those two.
        self._votes: defaultdict[tuple[Prompt, Response, Response], list[Vote]] = defaultdict(list)
        for comparison in comparisons:
            texts = [replace(response, model=None) for response in comparison.responses]
            for vote in comparison.votes:
                for i, j, _ in vote.points():
                    self._votes[comparison.prompt, texts[i], texts[j]].append(_on(vote, {0: i, 1: j}, 2))
                    self._votes[comparison.prompt, texts[j], texts[i]].append(_on(vote, {0: j, 1: i}, 2))

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        return [self._votes_on(request.prompt, request.answers) for request in requests]

    def votes_on(self, comparison: Comparison) -> tuple[Vote, ...]:
        return self._votes_on(comparison.prompt, list(map(answer_in, comparison.responses)))

    def _votes_on(self, prompt: Prompt, answers: Sequence[Answer]) -> tuple[Vote, ...]:
        texts = list(map(as_response, answers))
        return tuple(
            _on(vote, {i: 0, j: 1}, len(texts))
            for i, j in combinations(range(len(texts)), 2)
            for vote in self._votes.get((prompt, texts[i], texts[j]), ())
        )


def _on(vote: Vote, old_index: dict[int, int], responses: int) -> Vote:
    """The vote on another list of responses. `old_index` says where each that it judges stood before."""
    ranks = tuple(vote.ranks[old_index[new]] if new in old_index else None for new in range(responses))
    new_index = {old: new for new, old in old_index.items()}
    shown = tuple(new_index[old] for old in vote.shown if old in new_index) if vote.shown else None
    return replace(vote, ranks=ranks, shown=shown)
