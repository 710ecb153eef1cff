"""The README of an exported model, written from its lineage and the ledger.

Versions are described here as `summary.lineage` gives them: a dictionary of `inputs`, `settings`, `details` and
`sha256` for each reference.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import yaml

from rlhf_core.evaluation.authority import Word
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.evaluation.rewards.gate import gate_failures
from rlhf_core.evaluation.settings import GateSettings
from rlhf_core.plugins import is_target, without_folder
from rlhf_core.reports.page import Table, escape_markdown, format_optional, markdown_table
from rlhf_pipeline.artifacts.export.summary import lineage
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Round
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry

# How to use the kinds of reward model whose output is not simply one answer's score.
USAGE_BY_REWARD_KIND = {
    "pairwise": "Its response is `\\n\\nAnswer A: …\\n\\nAnswer B: …`. The log-odds that A is better are its score "
    "less the score with the answers swapped.",
    "process": "Its score for an answer up to the end of a line is the log-odds that this line is right. An "
    "answer's reward is the lowest.",
}
OUTCOME_PHRASES = {
    "promoted": "It beat the champion on test prompts, and passed every guard.",
    "awaiting_approval": "It passed its test, and awaits approval.",
    "not_better": "The test did not show it to be better than the champion.",
    "guard_failed": "It failed a guard, a suite or a benchmark.",
    "rival_better": "It clearly lost to a rival.",
    "not_confirmed": "It passed its test, but a second judge did not confirm that.",
    "gold_unreliable": "The judge's verdict could not be trusted.",
    "no_gold": "No independent judge tested it.",
}
VOTER_PHRASES = {"person": "by people", "model": "model-labelled", "unknown": "of unrecorded origin"}
# The input roles that name the model that a version was made from. The first that a version has is followed.
PARENT_MODEL_ROLES = ("original", "base", "adopted", "member_1", "model")


def model_card(workspace: Workspace, ref: str) -> str:
    """Return a stored model's Hugging Face model card. It can be published as it is.

    So it has figures and fixed words, and none of the ledger's sentences, which may quote prompts, answers or columns.
    """
    traced = lineage(Registry(workspace), ref)
    ref = traced["ref"]  # any alias is now a version number
    versions = traced["versions"]
    reference = Reference.parse(ref)
    is_policy = reference.kind == "policy"
    ledger = Ledger(workspace, reference.name)
    rounds = [entry for entry in ledger.rounds() if ref in (entry.policy, entry.reward)]

    if is_policy:
        introduction = _describe_policy(versions[ref])
        evidence = _policy_evidence(rounds)
    else:
        introduction = _describe_reward_model(versions[ref])
        evidence = _reward_evidence(workspace, rounds)
    for promotion in ledger.promotions():
        if promotion.policy == ref:
            evidence.append(f"It was made the champion by hand, on {promotion.time[:10]}.")

    sha256 = versions[ref]["sha256"]
    paragraphs = [
        f"# {escape_markdown(ref)}",
        introduction,
        f"Its base model is {escape_markdown(_base_model_name(ref, versions))}.",
        "## Evidence",
        *evidence,
        *_preferences_section(versions),
        "## Lineage",
        _lineage_table(versions),
        f"The SHA-256 of the stored version is `{sha256}`. The licences of its base model and data still apply.",
    ]
    body = "\n\n".join(paragraphs)
    return f"---\n{_front_matter(ref, versions, is_policy)}---\n\n{body}\n"


def _front_matter(ref: str, versions: dict[str, Any], is_policy: bool) -> str:
    """Return the YAML header that the Hub reads."""
    header = {
        "library_name": "transformers",
        "tags": ["rlhf", "rlhf-pipeline"],
        "pipeline_tag": "text-generation" if is_policy else "text-classification",
    }
    base_model = _hub_base_model(ref, versions)
    if base_model:
        header["base_model"] = base_model
    return yaml.safe_dump(header)


def _ancestry(ref: str, versions: dict[str, Any]) -> list[str]:
    """Return the version, the model that it was made from, and so on, up to one that is not in the store."""
    line = [ref]
    while line[-1] in versions:
        inputs = versions[line[-1]]["inputs"]
        line.append(next(inputs[role] for role in PARENT_MODEL_ROLES if role in inputs))
    return line


def _hub_base_model(ref: str, versions: dict[str, Any]) -> str | None:
    """Return the Hub id of the model that a version descends from, or None if that model was a local folder."""
    # A Hub model is recorded as `ID@COMMIT`.
    hub_id, separator, _ = _ancestry(ref, versions)[-1].partition("@")
    return hub_id if separator else None


def _base_model_name(ref: str, versions: dict[str, Any]) -> str:
    """Return the base model's Hub id and commit or, of a local folder, its hash and its name with no path."""
    *_, oldest_version, identity = _ancestry(ref, versions)
    if _hub_base_model(ref, versions):
        return identity
    settings = versions[oldest_version]["settings"]
    folder = settings.get("model") or settings.get("reward", {}).get("model")
    return f"{PurePath(folder).name} ({identity})" if folder else identity


def _lineage_table(versions: dict[str, Any]) -> str:
    rows = []
    for ref, version in versions.items():
        inputs = "; ".join(f"{role}: {_without_address(source)}" for role, source in version["inputs"].items())
        rows.append((ref, inputs))
    return markdown_table(Table(["Version", "Made from"], rows))


def _without_address(identity: str) -> str:
    """A hosted model's identity is `MODEL at URL`, and a sum's holds those of its parts."""
    return re.sub(r" at https?://\S+", ", hosted", identity)


def _describe_reward_model(version: dict[str, Any]) -> str:
    """Return a paragraph on what kind of reward model a version is, and how to use it."""
    kind = version["settings"].get("reward", {}).get("kind")
    if kind in USAGE_BY_REWARD_KIND:
        usage = USAGE_BY_REWARD_KIND[kind]
        return f"A {kind} reward model. {usage} `rlhf.json` holds its text format and its length limit."
    return (
        "A reward model. `rlhf.json` holds its text format, its length limit and the mean and deviation that "
        "normalise its scores; for an ensemble, it says how to combine the models in the `member-N` folders."
    )


def _describe_policy(version: dict[str, Any]) -> str:
    """Return a paragraph on how a policy was trained."""
    details = version["details"]
    if "demonstrations" in details:
        return f"A policy fine-tuned on {details['demonstrations']:,} answers. `rlhf.json` holds how it is sampled."
    if "step" not in details:
        return "The original policy, unchanged."
    algorithm = version["settings"]["optimize"]["algorithm"]
    method = escape_markdown(without_folder(algorithm)) if is_target(algorithm) else algorithm.upper()
    distance = "" if details["kl"] is None else f", at KL {details['kl']:z.1f} from the original in training"
    return (
        f"A policy trained by {method}: step {details['step']} of round {details['round']}{distance}. "
        "`rlhf.json` holds how it was sampled in training, and `generation_config.json` how to run it."
    )


def _policy_evidence(rounds: list[Round]) -> list[str]:
    """Return paragraphs on a policy's test, from the first of these rounds that is finished."""
    entry = next((entry for entry in rounds if entry.finished), None)
    if entry is None:
        return ["It has not been tested as a candidate."]
    decision = "Promoted" if entry.promoted else "Not promoted"
    verdict = f"{decision}. {OUTCOME_PHRASES.get(entry.outcome, '')}".strip()
    if entry.review:
        verdict += f" A reviewer {'approved' if entry.review.approved else 'rejected'} it on {entry.review.time[:10]}."
    if entry.rests_on:
        verdict += f" {Word(entry.rests_on, entry.agreement_with_people)}"
    verdict = "\n\n".join([verdict, *_further_figures(entry)])
    if entry.win_rate is None or not entry.win_rate_interval:
        return [verdict]

    low, high = entry.win_rate_interval
    at_equal_length = format_optional(entry.length_controlled_win_rate, ".1%") or "an unknown share"
    judge, _, relation_to_labels = (entry.gold or "").partition(", ")
    if judge.startswith("/"):
        judge = judge.rpartition("/")[2]  # the card must not give away a local path
    alarms = ", ".join(entry.alarms) or "none"
    return [
        verdict,
        f"Against the original it wins {entry.win_rate:.1%} ({low:.1%} to {high:.1%}), and "
        f"{at_equal_length} at equal length.",
        escape_markdown(f"The judge was {judge}, {relation_to_labels}"),
        f"Alarms in its round, which may concern later checkpoints: {escape_markdown(alarms)}.",
    ]


def _further_figures(entry: Round) -> Iterator[str]:
    """Yield a sentence on each opponent and further test. They are numbered, to keep their names private."""
    if entry.champion_win_rate is not None:
        yield f"Against the champion of its time it wins {entry.champion_win_rate:.1%}."
    if entry.confirm_win_rate is not None:
        yield f"By the second judge it wins {entry.confirm_win_rate:.1%} of {entry.confirm_prompts} fresh pairs."
    if entry.judge_audit:
        yield f"On those, the first judge {entry.judge_audit}."
    for number, win_rate in enumerate(entry.rivals.values(), 1):
        yield f"Against its rival {number} it wins {win_rate:.1%}."
    tests = {f"its suite {number}": scores for number, scores in enumerate(entry.suites.values(), 1)}
    tests |= {f"its benchmark {number}": scores for number, scores in enumerate(entry.benchmarks.values(), 1)}
    for test, scores in tests.items():
        by_role = ", ".join(f"the {role} {score:z.2f}" for role, score in scores.items())
        yield f"On {test}: {by_role}."


def default_gate_failures(workspace: Workspace, entry: Round) -> list[str]:
    """Why the default gate refuses a round's reward. The ledger's own reason may quote the user's columns."""
    evidence = RewardEvidence.model_validate(Run(workspace, entry.reward_run_id or "").result())
    return gate_failures(evidence.model_copy(update={"earlier_failures": []}), GateSettings())


def _reward_evidence(workspace: Workspace, rounds: list[Round]) -> list[str]:
    """Return paragraphs on a reward model's accuracy and faults, from the first of these rounds that measured it."""
    entry = next((entry for entry in rounds if entry.reward_run_id), None)
    if entry is None:
        return ["No round has a report on it."]
    evidence = RewardEvidence.model_validate(Run(workspace, entry.reward_run_id or "").result())

    paragraphs = []
    if evidence.heldout:
        paragraphs.append(f"On held-out pairs: {evidence.heldout.report}")
    for failure in default_gate_failures(workspace, entry):
        paragraphs.append(f"It fails the default gate: {escape_markdown(failure)}.")
    for name, measured in evidence.benchmarks.items():
        caveat = ", on only some of its subsets" if measured.bench.missing else ""
        paragraphs.append(f"On {escape_markdown(name)} it scores {measured.bench.score:.1%}{caveat}.")
    if evidence.weakness:
        paragraphs.append(escape_markdown(evidence.weakness))
    if entry.outcome == "gate_refused":
        paragraphs.append("The gate refused it.")
    return paragraphs


def _preferences_section(versions: dict[str, Any]) -> list[str]:
    """Return a heading and a paragraph on the largest set of preferences among the versions, if there is one."""
    preference_sets = [version["details"] for version in versions.values() if "voters" in version["details"]]
    if not preference_sets:
        return []
    largest = max(preference_sets, key=lambda details: details["votes"])
    counts = Counter(largest["voters"]).most_common()
    votes = ", ".join(f"{count:,} {VOTER_PHRASES[kind]}" for kind, count in counts)
    return [
        "## Preferences",
        f"{largest['comparisons']:,} comparisons, some held out from training. Their votes: {votes}.",
    ]
