"""The policy report, of a round or of `compare`."""

from collections.abc import Iterator, Sequence

from rlhf_core.evaluation.policy_evidence import Entrant, PolicyEvidence, Raised
from rlhf_core.reports.curve_parts import best_of_parts, training_parts
from rlhf_core.reports.page import Page, Panel, Part, Table, Tone, shown

UNKNOWN = "not measurable: one is nearly always the longer"
REMEDIES = {
    "over_optimisation": "Lower `gold.patience`, raise `optimize.kl.beta`, or collect votes on this policy's answers.",
    "length_growth": "Try `reward.debias_length` or `optimize.length_penalty`.",
    "diversity_collapse": "Raise `optimize.kl.beta` or `optimize.entropy_bonus`.",
    "repetition": "Raise `optimize.kl.beta`, and see the reward report's repetition probe.",
    "unfinished": "Raise `optimize.unfinished_penalty` or `optimize.max_new_tokens`.",
    "ensemble_disagreement": "The answers have left what the votes cover. Collect more, or use `reward.combine: min`.",
    "sycophancy": "See the reward report's flattery and false agreement probes, and add votes against both.",
    "refusals": "Add votes in which a helpful answer beats a needless refusal.",
}


def policy_page(
    evidence: PolicyEvidence,
    title: str,
    verdict: str,
    tone: Tone,
    notes: Sequence[str] = (),
) -> Page:
    training, previews = training_parts(evidence.training), best_of_parts(evidence.best_of)
    independent = [*_results(evidence), *training["independent"], *previews["independent"], *_answers(evidence)]
    proxy = training["proxy"] + previews["proxy"]
    if scored := [(own.name, f"{own.proxy:.2f}") for own in evidence.entrants if own.proxy is not None]:
        proxy.insert(0, Part("On test prompts", [Table(["Policy", "Mean proxy reward"], scored)]))
    alarms, notes = evidence.all_alarms, list(notes)
    if names := list(dict.fromkeys(raised.alarm.name for raised in alarms)):
        notes.append(f"Alarms: {', '.join(names)}." + _which(evidence))
    elif evidence.entrants:
        notes.append("No alarm was raised.")
    panels = [
        Panel("alarms", "Alarms", [_alarm(raised) for raised in alarms]),
        Panel("independent", "Independent evidence: gold, guards and suites", independent),
        Panel("proxy", "The proxy: what was optimised, and so no evidence of a gain", proxy),
    ]
    return Page(title, verdict, tone, notes + ([f"Gold: {evidence.gold}"] if evidence.gold else []), panels)


def _which(evidence: PolicyEvidence) -> str:
    if evidence.training is None:
        return ""
    own = ", ".join(dict.fromkeys(raised.alarm.name for raised in evidence.alarms))
    return f" On test prompts the candidate, from step {evidence.training.chosen}, raises {own or 'none'}."


def _alarm(raised: Raised) -> Part:
    alarm = raised.alarm
    before = "At gold's peak" if alarm.name == "over_optimisation" else "The baseline's answer"
    table = Table(["Prompt", "Answer", before], [(e.prompt, e.response, e.before) for e in alarm.exhibits], 3)
    return Part(f"{alarm.name}: {raised.where}", [f"{alarm.message} {REMEDIES[alarm.name]}", table])


def _results(evidence: PolicyEvidence) -> Iterator[Part]:
    if not evidence.matches:
        return
    rows = [(own.a, own.b, own.win_rate, own.length_controlled or UNKNOWN) for own in evidence.matches]
    title = f"Win rates on {evidence.matches[0].win_rate.count:,} test prompts"
    yield Part(title, [Table(["Policy", "Against", "Wins", "Wins at equal length"], rows)])
    ratings = [(name, f"{own.value:.0f}", f"{own.low:.0f} to {own.high:.0f}") for name, own in evidence.ratings.items()]
    meaning = "Bradley-Terry on the Elo scale" + (
        ", from the tests of all rounds so far with this judge." if evidence.training else "."
    )
    yield Part("Ratings", [meaning, Table(["Policy", "Rating", "Interval"], ratings)])
    columns = ["Policy", "Gold", "KL", "Tokens", "Distinct bigrams", "Repetition", "Unfinished", "Fluency loss"]
    failures = [f"{own.name}: {failure}." for own in evidence.entrants for failure in own.failures]
    passed = "No guard that is switched on and could be checked fails."
    unchecked = [
        f"{own.name} has another vocabulary than the baseline, so only its suites are checked."
        for own in evidence.entrants
        if own.kl is None
    ]
    yield Part(
        "Guards", [Table(columns, [_traits(own) for own in evidence.entrants]), *(failures or [passed]), *unchecked]
    )
    checks = [
        (own.name, check.name, f"{check.before:.3f}", f"{check.after:.3f}", "fails" if check.failure else "passes")
        for own in evidence.entrants
        for check in own.checks
    ]
    if checks:
        yield Part("Suites and retention", [Table(["Policy", "Check", "The baseline's", "Its own", "Result"], checks)])


def _traits(own: Entrant) -> list[str | None]:
    traits, shares = own.traits, (own.traits.diversity, own.traits.repetition, own.traits.unfinished)
    figures = shown(own.gold), shown(own.kl, "z.1f"), f"{traits.length:.1f}", *(f"{share:.0%}" for share in shares)
    return [own.name, *figures, None if own.kl is None else f"{traits.fluency_loss:.2f}"]


def _answers(evidence: PolicyEvidence) -> Iterator[Part]:
    if evidence.samples:
        columns = ["Prompt", *(own.name for own in evidence.entrants)]
        yield Part("Test answers, evenly spaced and not picked", [Table(columns, evidence.samples, len(columns))])
