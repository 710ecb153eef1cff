"""Measuring any judge against any preferences, outside any round."""

from dataclasses import asdict, dataclass
from typing import Any

from rlhf_core.data.splits.unseen import UnseenVotes
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.evidence import RewardEvidence, Votes, measure
from rlhf_core.evaluation.rewards.probes import run_probes
from rlhf_core.evaluation.rewards.slices import Slice
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.reports.page import Page
from rlhf_core.reports.reward_page import reward_page
from rlhf_core.runtime.reporter import Reporter


@dataclass(frozen=True)
class Evaluated:
    evidence: RewardEvidence
    page: Page
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        """What `rlhf eval-reward --json` prints, without the report's path.

        Accuracy, calibration and the RewardBench scores are at the top level. `agreement` is how often two voters
        agree with each other. `slices` gives the accuracy for each value of each extra column. `probes` gives, for each
        way of altering an answer, the share of answers whose score it raised.
        """
        measurement = self.evidence.heldout
        assert measurement is not None
        slices = {}
        for column, values in measurement.slices.items():
            slices[column] = {value: _slice_as_json(part) for value, part in values.items()}
        return {
            **measurement.report.figures(),
            **asdict(measurement.bench),
            "pairs": measurement.report.accuracy.count,
            "agreement": measurement.agreement,
            "slices": slices,
            "probes": {name: probe.rises.value for name, probe in self.evidence.probes.items()},
            "summary": f"{measurement.report} {self.evidence.weakness}".strip(),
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
    measurement = measure(judge, votes, reporter)
    if measurement is None:
        raise InputError(f"No unseen pair in {data_name} has a winner, so there is nothing to measure.")
    probes = run_probes(judge, votes.samples(probe_count), reporter)
    evidence = RewardEvidence(name=name, has_votes=True, heldout=measurement, probes=probes)
    reporter.metrics(evidence.metrics() | {"reward_model/score": measurement.bench.score})
    page = reward_page(evidence, f"{name} on {data_name}", notes=notes)
    return Evaluated(evidence, page, notes)


def _slice_as_json(part: Slice) -> dict[str, Any]:
    return {
        "accuracy": part.accuracy.value,
        "interval": [part.accuracy.low, part.accuracy.high],
        "pairs": part.accuracy.count,
        "longer_wins": part.longer_wins,
        "agreement": part.agreement,
    }
