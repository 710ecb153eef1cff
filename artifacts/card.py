"""A model card, from a version's lineage and the ledger."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import yaml

from rlhf_core.evaluation.gate import gate_failures
from rlhf_core.evaluation.reward_evidence import RewardEvidence
from rlhf_core.evaluation.settings import GateSettings
from rlhf_core.reports.page import Table, markdown_table, plain, shown
from rlhf_pipeline.artifacts.ledger import Ledger, Round
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.artifacts.summary import lineage
from rlhf_pipeline.artifacts.workspace import Workspace

USES = {
    "pairwise": "Its response is `\\n\\nAnswer A: …\\n\\nAnswer B: …`. The log-odds that A is better are its score "
    "less the score with the answers swapped.",
    "process": "Its score for an answer up to the end of a line is the log-odds that this line is right. An "
    "answer's reward is the lowest.",
}
VOTERS = {"person": "by people", "model": "model-labelled", "unknown": "of unrecorded origin"}


def model_card(workspace: Workspace, ref: str) -> str:
    """It names no path, so that it can be published as it is."""
    traced, parsed = lineage(Registry(workspace), ref), Reference.parse(ref)
    ref, versions = traced["ref"], traced["versions"]
    own, is_policy = versions[ref], parsed.kind == "policy"
    ledger = Ledger(workspace, parsed.name)
    entries = [entry for entry in ledger.rounds() if ref in (entry.policy, entry.reward)]
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["rlhf", "rlhf-pipeline"]}
    header["pipeline_tag"] = "text-generation" if is_policy else "text-classification"
    if base := _hub_base(ref, versions):
        header["base_model"] = base
    rows = [(name, "; ".join(f"{k}: {v}" for k, v in each["inputs"].items())) for name, each in versions.items()]
    sections = [
        f"# {plain(ref)}",
        _what_it_is(own, is_policy),
        "## Evidence",
        *(_policy_evidence(entries) if is_policy else _reward_evidence(workspace, entries)),
        *(f"It was made the champion by hand, on {own.time[:10]}." for own in ledger.promotions() if own.policy == ref),
        *_votes(versions),
        "## Lineage",
        markdown_table(Table(["Version", "Made from"], rows)),
        f"The SHA-256 of the stored version is `{own['sha256']}`. The licences of its base model and data still apply.",
    ]
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(sections) + "\n"


def _hub_base(ref: str, versions: dict[str, Any]) -> str | None:
    while ref in versions:
        inputs = versions[ref]["inputs"]
        ref = next(inputs[role] for role in ("original", "base", "adopted", "member_1", "model") if role in inputs)
    return ref.partition("@")[0] if "@" in ref else None


def _what_it_is(own: dict[str, Any], is_policy: bool) -> str:
    details = own["details"]
    if (kind := own["settings"].get("reward", {}).get("kind")) in USES:
        return f"A {kind} reward model. {USES[kind]} `rlhf.json` holds its text format and its length limit."
    if not is_policy:
        return (
            "A reward model. `rlhf.json` holds its text format, its length limit and the mean and deviation that "
            "normalise its scores; for an ensemble, it says how to combine the models in the `member-N` folders."
        )
    if "demonstrations" in details:
        return f"A policy fine-tuned on {details['demonstrations']:,} answers. `rlhf.json` holds how it is sampled."
    if "step" not in details:
        return "The original policy, unchanged."
    method = own["settings"]["optimize"]["algorithm"].upper()
    distance = "" if details["kl"] is None else f", at KL {details['kl']:z.1f} from the original in training"
    return (
        f"A policy trained by {method}: step {details['step']} of round {details['round']}{distance}. "
        "`rlhf.json` holds how it was sampled."
    )


def _policy_evidence(entries: list[Round]) -> Iterator[str]:
    if not (entry := next((entry for entry in entries if entry.finished), None)):
        yield "It has not been tested as a candidate."
        return
    yield f"{'Promoted' if entry.promoted else 'Not promoted'}. {plain(entry.reason)}"
    if entry.win_rate is not None and entry.win_rate_interval:
        low, high = entry.win_rate_interval
        yield (
            f"Against the original it wins {entry.win_rate:.1%} ({low:.1%} to {high:.1%}), and "
            f"{shown(entry.length_controlled_win_rate, '.1%') or 'an unknown share'} at equal length."
        )
        judge, _, relation = (entry.gold or "").partition(", ")
        yield plain(f"The judge was {judge.rpartition('/')[2] if judge.startswith('/') else judge}, {relation}")
        yield f"Alarms in its round, which may concern later checkpoints: {plain(', '.join(entry.alarms) or 'none')}."


def _reward_evidence(workspace: Workspace, entries: list[Round]) -> Iterator[str]:
    if not (entry := next((entry for entry in entries if entry.reward_run_id), None)):
        yield "No round has a report on it."
        return
    evidence = RewardEvidence.model_validate(Run(workspace, entry.reward_run_id or "").result())
    if own := evidence.heldout:
        yield f"On held-out pairs: {own.report}"
    yield from (f"It fails the default gate: {failure}." for failure in gate_failures(evidence, GateSettings()))
    for name, own in evidence.benchmarks.items():
        partly = ", on only some of its subsets" * bool(own.bench.missing)
        yield f"On {plain(name)} it scores {own.bench.score:.1%}{partly}."
    if evidence.weakness:
        yield plain(evidence.weakness)
    if entry.outcome == "gate_refused":
        yield plain(entry.reason)


def _votes(versions: dict[str, Any]) -> Iterator[str]:
    sets = [each["details"] for each in versions.values() if "voters" in each["details"]]
    if sets:
        details = max(sets, key=lambda each: each["votes"])
        kinds = ", ".join(f"{count:,} {VOTERS[kind]}" for kind, count in Counter(details["voters"]).most_common())
        yield "## Preferences"
        yield f"{details['comparisons']:,} comparisons, some held out from training. Their votes: {kinds}."
