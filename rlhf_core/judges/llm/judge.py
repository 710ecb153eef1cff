"""Votes from a language model, which is asked about every pair of answers in both orders."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from rlhf_core.data.records import Vote
from rlhf_core.judges.base import Request, vote_on_pair
from rlhf_core.judges.llm.asking import Asker, Call
from rlhf_core.judges.llm.questions import Preferred, comparing_question, read_verdict
from rlhf_core.judges.llm_settings import LanguageModel, LLMJudge
from rlhf_core.runtime.hashing import digest
from rlhf_core.runtime.reporter import SILENT, Reporter

# The verdicts, in order and then swapped, on which both orders agree.
_FIRST_WINS = ("A", "B")
_SECOND_WINS = ("B", "A")
_BOTH_TIE = ("tie", "tie")
# A vote's reason has both replies, each after one of these.
_IN_ORDER = "In this order: "
_SWAPPED = "\n\nSwapped: "
DEFAULT_CAP = LanguageModel.model_fields["max_tokens"].default


def judge_identity(settings: LanguageModel, model: str) -> str:
    """`model`, which identifies the weights or their endpoint, with a hash of the settings that change a reply."""
    options = settings.model_dump(include={"rubric", "principles", "samples", "temperature", "max_tokens"})
    if settings.extra_body:  # left out when empty, so that identities stored before the key existed still match
        options["extra_body"] = settings.extra_body
    if settings.base_url and settings.sets("max_tokens") and settings.max_tokens == DEFAULT_CAP:
        options["sends_cap"] = True  # an API is not sent the default unless it is given
    return f"{model} ({digest(options)[:8]})"


def verdicts_behind(vote: Vote) -> list[Preferred | None]:
    """What a language model said in each order, of a vote that `LLMComparer` gave. Empty for any other vote."""
    if vote.reason is None or not vote.reason.startswith(_IN_ORDER):
        return []
    return [read_verdict(reply) for reply in vote.reason.removeprefix(_IN_ORDER).split(_SWAPPED, 1)]


@dataclass(frozen=True)
class _Ballot:
    """The two calls that give one vote on two responses of a request. All three numbers are indices."""

    request: int
    first: int
    second: int
    in_order: Call  # shows `first` as answer A
    swapped: Call  # shows `second` as answer A


@dataclass
class _Statistics:
    """How the judge behaved in one `compare`: what it cost, and how much the order of the answers swayed it."""

    calls: int
    cached: int
    verdicts: Counter[Preferred | None] = field(default_factory=Counter)  # None is an unreadable reply
    pairs: int = 0  # with two readable replies
    agreeing_pairs: int = 0

    def add(self, verdicts: tuple[Preferred | None, Preferred | None]) -> None:
        """Count one ballot's verdicts."""
        self.verdicts.update(verdicts)
        if None not in verdicts:
            self.pairs += 1
        if verdicts in (_FIRST_WINS, _SECOND_WINS, _BOTH_TIE):
            self.agreeing_pairs += 1

    def report(self, reporter: Reporter) -> None:
        """Log the `judge/` metrics and print one line, unless nothing was asked."""
        if not (self.calls or self.cached):
            return
        unreadable = self.verdicts[None]
        metrics: dict[str, float] = {"calls": self.calls, "cached": self.cached, "unreadable": unreadable}
        text = f"  Judge: {self.calls:,} calls, {self.cached:,} cached, {unreadable:,} unreadable"
        decided = self.verdicts["A"] + self.verdicts["B"]
        if decided:
            metrics["first_wins"] = self.verdicts["A"] / decided
            text += f"; it picks the answer shown first {metrics['first_wins']:.0%} of the time"
        if self.pairs:
            metrics["order_agreement"] = self.agreeing_pairs / self.pairs
            text += f"; both orders agree on {metrics['order_agreement']:.0%} of pairs"
        reporter.metrics({f"judge/{name}": value for name, value in metrics.items()})
        reporter.say(f"{text}.")


@dataclass(frozen=True)
class LLMComparer:
    """Compares answers by asking a language model. A win needs both orders to agree, which cancels position bias."""

    settings: LLMJudge
    asker: Asker

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """Up to `samples` votes on each pair of different answers. An unreadable reply gives no vote."""
        ballots = [ballot for index, request in enumerate(requests) for ballot in self._ballots(index, request)]
        # Asked in the order of their hashes, so that a budget that runs out has bought a random sample.
        calls = []
        for ballot in sorted(ballots, key=lambda ballot: ballot.in_order.key):
            calls += [ballot.in_order, ballot.swapped]
        replies, cached = self.asker.ask(calls, reporter)
        statistics = _Statistics(calls=len(replies) - cached, cached=cached)
        votes: list[list[Vote]] = [[] for _ in requests]
        for ballot in ballots:
            if ballot.in_order.key not in replies or ballot.swapped.key not in replies:
                continue  # the budget ran out
            in_order = replies[ballot.in_order.key]
            swapped = replies[ballot.swapped.key]
            verdicts = (read_verdict(in_order), read_verdict(swapped))
            statistics.add(verdicts)
            if None in verdicts:
                continue
            # Verdicts that contradict each other leave both in place 0, which is a tie.
            places = {ballot.first: int(verdicts == _SECOND_WINS), ballot.second: int(verdicts == _FIRST_WINS)}
            reason = f"{_IN_ORDER}{in_order.strip()}{_SWAPPED}{swapped.strip()}"
            votes[ballot.request].append(vote_on_pair(requests[ballot.request], places, self.settings.model, reason))
        statistics.report(reporter)
        return [tuple(request_votes) for request_votes in votes]

    def _ballots(self, index: int, request: Request) -> list[_Ballot]:
        """`samples` ballots for each pair of the request's responses that differ."""
        texts = request.side_by_side().responses
        ballots = []
        for first, second in combinations(range(len(texts)), 2):
            if texts[first] == texts[second]:
                continue
            in_order = comparing_question(self.settings, request.prompt, texts[first], texts[second])
            swapped = comparing_question(self.settings, request.prompt, texts[second], texts[first])
            for sample in range(self.settings.samples):
                ballot = _Ballot(
                    index, first, second, self.asker.call(in_order, sample), self.asker.call(swapped, sample)
                )
                ballots.append(ballot)
        return ballots
