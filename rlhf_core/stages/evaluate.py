"""Measuring any judge against any preferences, outside any round."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlhf_core.data.records import Comparison
from rlhf_core.data.splits.unseen import UnseenVotes
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.evidence import RewardEvidence, Votes, measure_verdicts
from rlhf_core.evaluation.rewards.outcomes import judge_comparisons, scored_pairs
from rlhf_core.evaluation.rewards.probes import run_probes
from rlhf_core.evaluation.rewards.ranking import PairResult, results_by_pair
from rlhf_core.evaluation.rewards.slices import Slice
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.stored_votes import StoredVotes
from rlhf_core.reports.page import Page
from rlhf_core.reports.reward_page import reward_page
from rlhf_core.runtime.reporter import Reporter


@dataclass(frozen=True)
class Evaluated:
    evidence: RewardEvidence
    page: Page
    notes: list[str]
    results: dict[str, PairResult]  # for ranking it among other judges

    def as_json(self) -> dict[str, Any]:
        """What `rlhf eval-reward --json` prints, without the report's path.

        Accuracy, calibration and the RewardBench scores are at the top level. `agreement` is how often two voters
        agree with each other. `slices` gives the accuracy for each value of each extra column. `probes` gives, for each
        way of altering an answer, the share of answers whose score it raised.
        """
        measurement = self.evidence.heldout
        assert measurement is not None
        audited = f"It {measurement.audit}." if measurement.audit else ""
        slices = {}
        for column, values in measurement.slices.items():
            slices[column] = {value: _slice_as_json(part) for value, part in values.items()}
        return {
            **measurement.report.figures(),
            **asdict(measurement.bench),
            "pairs": measurement.report.accuracy.count,
            "agreement": measurement.agreement,
            "audit": asdict(measurement.audit) if measurement.audit else None,
            "slices": slices,
            "probes": {name: probe.rises.value for name, probe in self.evidence.probes.items()},
            "summary": " ".join(filter(None, [str(measurement.report), audited, self.evidence.weakness])),
            "notes": self.notes,
        }


def evaluate_judge(
    judge: Scorer | Comparer, name: str, unseen: UnseenVotes, data_name: str, probe_count: int, reporter: Reporter
) -> Evaluated:
    """Measure the judge's accuracy on votes that it was not trained on, and probe it on some of their answers."""
    notes = []
    if unseen.note:
        notes.append(unseen.note)
        reporter.say(f"  {unseen.note}")
    votes = Votes.of(unseen.comparisons)
    verdicts = judge_comparisons(judge, votes.comparisons, reporter)
    measurement = measure_verdicts(verdicts, votes, has_scores=isinstance(judge, Scorer))
    if measurement is None:
        raise InputError(f"No unseen pair in {data_name} has a winner, so there is nothing to measure.")
    if measurement.audit and not measurement.audit.by_people:
        notes.append("Nothing says who gave the votes. With `--voters person`, the judge counts as checked by people.")
    probes = run_probes(judge, votes.samples(probe_count), reporter)
    evidence = RewardEvidence(name=name, has_votes=True, heldout=measurement, probes=probes)
    reporter.metrics(evidence.metrics() | {"reward_model/score": measurement.bench.score})
    page = reward_page(evidence, f"{name} on {data_name}", notes=notes)
    results = results_by_pair(scored_pairs(votes.comparisons, verdicts.scores, votes.families))
    return Evaluated(evidence, page, notes, results)


def also_judged_by(stored: StoredVotes, name: str, comparisons: Sequence[Comparison]) -> UnseenVotes:
    """The comparisons that a file of a judge's votes has too."""
    shared = [comparison for comparison in comparisons if stored.votes_on(comparison)]
    if not shared:
        raise InputError(f"{name} has no vote on any pair of the data. Both must have the same prompts and answers.")
    left_out = len(comparisons) - len(shared)
    return UnseenVotes(shared, f"{left_out:,} comparison(s) are not in {name}, and are left out." if left_out else "")


def _slice_as_json(part: Slice) -> dict[str, Any]:
    return {
        "accuracy": part.accuracy.value,
        "interval": [part.accuracy.low, part.accuracy.high],
        "pairs": part.accuracy.count,
        "longer_wins": part.longer_wins,
        "agreement": part.agreement,
    }
