"""Any judge against any preferences, outside any round."""

from dataclasses import asdict
from typing import Any
from uuid import uuid4

from rlhf_core.console import say
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.sources import reading_identity
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.evaluation.probes import run_probes
from rlhf_core.evaluation.reward_evidence import Measurement, RewardEvidence, Votes, measure
from rlhf_core.judges.settings import ImplicitJudge, Machine, ModelJudge
from rlhf_core.reports.reward_page import reward_page
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.tasks.job import Place
from rlhf_pipeline.tasks.judges import identify, load_machine
from rlhf_pipeline.tasks.pages import publish_page
from rlhf_pipeline.tasks.preferences import load_comparisons, report_reading
from rlhf_pipeline.tasks.stage import Stage, stage_task
from rlhf_pipeline.tasks.unseen import unseen_votes


@stage_task
def evaluate_judge(place: Place, settings: Machine, data: PreferenceSource, probes: int) -> dict[str, Any]:
    registry, judge = place.registry, identify(place.registry, settings)
    reading = None if is_reference(data.source) else read_preferences(data)
    source = reading_identity(data) if reading else registry.get(data.source, "preferences").ref
    given = reading.records if reading else load_comparisons(registry, source)
    kept, left_out = unseen_votes(
        registry, settings.model if isinstance(settings, ModelJudge | ImplicitJudge) else None, given
    )
    votes, notes = Votes.of(kept), [left_out] * bool(left_out)
    hardware = Hardware()
    say(f"Device: {hardware}.")
    loaded = load_machine(registry, settings, hardware, raw=True)
    # A function's imports or a served model may have changed unseen, so each evaluation is a run of its own.
    options = {"model": judge.name, "data": data.source, "probes": probes, "attempt": uuid4().hex}
    stage = Stage(place, "measure a judge", options, {"judge": judge.identity, "preferences": source})
    with stage.open() as work:
        if reading:
            report_reading(work, reading)
        for note in notes:
            work.reporter.say(f"  {note}")
        if (found := measure(loaded, votes, work.reporter)) is None:
            raise InputError(f"No unseen pair in {data.source} has a winner, so there is nothing to measure.")
        tried = run_probes(loaded, votes.samples(probes), work.reporter)
        evidence = RewardEvidence(name=judge.name, has_votes=True, heldout=found, probes=tried)
        work.reporter.metrics(evidence.metrics() | {"reward_model/score": found.bench.score})
        work.run.store_result(evidence.model_dump(mode="json"))
        page = reward_page(evidence, f"{judge.name} on {data.source}", notes=notes)
        publish_page(page, "reward", path := place.workspace.reports(place.name) / f"{stage.key[:8]}.html", work.run)
    rises = {name: probe.rises.value for name, probe in tried.items()}
    summary = f"{found.report} {evidence.weakness}".strip()
    return _plain(found) | {"probes": rises, "summary": summary, "notes": notes, "report": str(path)}


def _plain(found: Measurement) -> dict[str, Any]:
    slices = {
        column: {
            value: {
                "accuracy": own.accuracy.value,
                "interval": [own.accuracy.low, own.accuracy.high],
                "pairs": own.accuracy.count,
                "longer_wins": own.longer_wins,
                "agreement": own.agreement,
            }
            for value, own in values.items()
        }
        for column, values in found.slices.items()
    }
    others = {"pairs": found.report.accuracy.count, "agreement": found.agreement, "slices": slices}
    return found.report.figures() | asdict(found.bench) | others
