"""Votes from a language model: every pair, in both orders."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from rlhf_core.data.records import Vote
from rlhf_core.hashing import digest
from rlhf_core.judges.base import Request
from rlhf_core.judges.llm.asking import Asker, Call
from rlhf_core.judges.llm.questions import question, read_verdict
from rlhf_core.judges.settings import LanguageModel, LLMJudge
from rlhf_core.reporter import SILENT, Reporter


def judge_identity(settings: LanguageModel, model: str) -> str:
    """`model` identifies the weights, or names them at their endpoint."""
    chosen = settings.model_dump(include={"rubric", "principles", "samples", "temperature", "max_tokens"})
    return f"{model} ({digest(chosen)[:8]})"


def calls_for(settings: LLMJudge, responses: int) -> int:
    return responses * (responses - 1) * settings.samples


@dataclass(frozen=True)
class _Ballot:
    request: int
    pair: tuple[int, int]
    calls: tuple[Call, Call]  # with the pair's first answer shown first, and then second


@dataclass(frozen=True)
class LLMComparer:
    settings: LLMJudge
    asker: Asker

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        ballots = [ballot for index, request in enumerate(requests) for ballot in self._ballots(index, request)]
        # In the order of their hashes, so that a budget that runs out has bought a random sample.
        calls = (call for ballot in sorted(ballots, key=lambda b: b.calls[0].key) for call in ballot.calls)
        replies, cached = self.asker.ask(calls, reporter)
        votes: list[list[Vote]] = [[] for _ in requests]
        counts = Counter(calls=len(replies) - cached, cached=cached)
        for ballot in ballots:
            if all(call.key in replies for call in ballot.calls):
                both = [replies[call.key] for call in ballot.calls]
                votes[ballot.request] += self._vote(ballot, both, len(requests[ballot.request].responses), counts)
        _report(counts, reporter)
        return list(map(tuple, votes))

    def _ballots(self, index: int, request: Request) -> list[_Ballot]:
        settings, texts = self.settings, request.responses

        def call(first: str, second: str, sample: int) -> Call:
            return self.asker.call(question(settings, request.prompt, first, second), sample)

        return [
            _Ballot(index, (i, j), (call(texts[i], texts[j], sample), call(texts[j], texts[i], sample)))
            for i, j in combinations(range(len(texts)), 2)
            if texts[i] != texts[j]
            for sample in range(settings.samples)
        ]

    def _vote(self, ballot: _Ballot, replies: list[str], size: int, counts: Counter[str]) -> list[Vote]:
        """A win needs both orders to agree, and anything else that can be read is a tie."""
        verdicts = [read_verdict(reply) for reply in replies]
        counts.update(verdict or "unreadable" for verdict in verdicts)
        if None in verdicts:
            return []
        places = {("A", "B"): (0, 1), ("B", "A"): (1, 0)}.get((str(verdicts[0]), str(verdicts[1])), (0, 0))
        counts.update(pairs=1, consistent=places != (0, 0) or verdicts == ["tie", "tie"])
        ranks = dict(zip(ballot.pair, places, strict=True))
        reason = f"In this order: {replies[0].strip()}\n\nSwapped: {replies[1].strip()}"
        return [Vote(tuple(ranks.get(index) for index in range(size)), "model", self.settings.model, reason=reason)]


def _report(counts: Counter[str], reporter: Reporter) -> None:
    values: dict[str, float] = {name: counts[name] for name in ("calls", "cached", "unreadable")}
    text = f"  Judge: {counts['calls']:,} calls, {counts['cached']:,} cached, {counts['unreadable']:,} unreadable"
    if decided := counts["A"] + counts["B"]:
        values["first_wins"] = counts["A"] / decided
        text += f"; it picks the answer shown first {values['first_wins']:.0%} of the time"
    if counts["pairs"]:
        values["order_agreement"] = counts["consistent"] / counts["pairs"]
        text += f"; both orders agree on {values['order_agreement']:.0%} of pairs"
    if counts["calls"] or counts["cached"]:
        reporter.metrics({f"judge/{name}": value for name, value in values.items()})
        reporter.say(f"{text}.")
