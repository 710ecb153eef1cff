"""Laying out the policy report, of a round or of `rlhf compare`.

The "proxy" is the reward that was optimised, and "gold" is the independent judge. An "entrant" is one of the policies
that were tested; the first is the baseline.
"""

from collections.abc import Iterable, Iterator, Sequence

from rlhf_core.evaluation.guards import Traits
from rlhf_core.evaluation.policy_evidence import Entrant, Match, PolicyEvidence, RaisedAlarm
from rlhf_core.reports.change_parts import change_notes, change_parts
from rlhf_core.reports.curve_parts import best_of_parts, training_parts
from rlhf_core.reports.page import Page, Panel, Part, Table, Tone, format_optional

NO_LENGTH_CONTROL = "not measurable: one is nearly always the longer"
# What to try, by the name of the alarm.
REMEDIES = {
    "over_optimisation": "Lower `gold.patience`, raise `optimize.kl.beta`, or collect votes on this policy's answers.",
    "length_growth": "Try `reward.debias_length` or `optimize.length_penalty`.",
    "diversity_collapse": "Raise `optimize.kl.beta` or `optimize.entropy_bonus`.",
    "repetition": "Raise `optimize.loop_penalty`, and see the reward report's repetition probe.",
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
    """Build the policy report, with panels for the alarms, the independent evidence and the proxy."""
    training = training_parts(evidence.training)
    best_of = best_of_parts(evidence.best_of)
    alarms = [_alarm_part(raised) for raised in evidence.all_alarms]
    independent = [*_test_parts(evidence), *training.independent, *best_of.independent, *_sample_parts(evidence)]
    proxy = [*_mean_proxy_parts(evidence.entrants), *training.proxy, *best_of.proxy]
    panels = [
        Panel("alarms", "Alarms", alarms),
        Panel("independent", "Independent evidence: gold, guards and suites", independent),
        Panel("proxy", "The proxy: what was optimised, and so no evidence of a gain", proxy),
    ]

    notes = [*notes, *change_notes(evidence)]
    if alarms:
        notes.append(_describe_alarms(evidence))
    elif evidence.entrants:
        notes.append("No alarm was raised.")
    if evidence.gold:
        notes.append(f"Gold: {evidence.gold}")
    return Page(title, verdict, tone, notes, panels)


def _describe_alarms(evidence: PolicyEvidence) -> str:
    """Name every alarm and, after training, those that the chosen checkpoint still raises on test prompts."""
    text = f"Alarms: {_alarm_names(evidence.all_alarms)}."
    if evidence.training is not None:
        on_test = _alarm_names(evidence.alarms) or "none"
        text += f" On test prompts the candidate, from step {evidence.training.chosen}, raises {on_test}."
    return text


def _alarm_names(alarms: Iterable[RaisedAlarm]) -> str:
    """List the alarms' names, each once."""
    return ", ".join(dict.fromkeys(raised.alarm.name for raised in alarms))


def _alarm_part(raised: RaisedAlarm) -> Part:
    """Show one alarm, with its remedy and the answers that raised it."""
    alarm = raised.alarm
    compared_with = "At gold's peak" if alarm.name == "over_optimisation" else "The baseline's answer"
    rows = [(exhibit.prompt, exhibit.response, exhibit.before) for exhibit in alarm.exhibits]
    table = Table(["Prompt", "Answer", compared_with], rows, quoted=3)
    return Part(f"{alarm.name}: {raised.where}", [f"{alarm.message} {REMEDIES[alarm.name]}", table])


def _test_parts(evidence: PolicyEvidence) -> Iterator[Part]:
    """Yield the results on the test prompts, if there was a test."""
    if not evidence.matches:
        return
    yield _win_rates_part([*evidence.matches, *evidence.rival_matches])
    yield _ratings_part(evidence)
    yield from change_parts(evidence)
    if evidence.entrants:
        yield _guards_part(evidence.entrants)
    if any(entrant.checks for entrant in evidence.entrants):
        yield _suites_part(evidence.entrants)


def _win_rates_part(matches: Sequence[Match]) -> Part:
    rows = [
        (match.a, match.b, match.win_rate, match.length_controlled or NO_LENGTH_CONTROL, match.win_rate.count)
        for match in matches
    ]
    table = Table(["Policy", "Against", "Wins", "Wins at equal length", "Prompts"], rows)
    remarks = [f"{one.a} against {one.b}: {one.merit.abstentions}" for one in matches if one.merit.abstentions]
    return Part(f"Win rates on {matches[0].win_rate.count:,} test prompts, as served", [table, *remarks])


def _ratings_part(evidence: PolicyEvidence) -> Part:
    if evidence.training:  # a round's report; that of `compare` has no training
        meaning = "Bradley-Terry on the Elo scale, from the tests of all rounds so far with this judge."
    else:
        meaning = "Bradley-Terry on the Elo scale."
    rows = [
        (name, f"{rating.value:.0f}", f"{rating.low:.0f} to {rating.high:.0f}")
        for name, rating in evidence.ratings.items()
    ]
    return Part("Ratings", [meaning, Table(["Policy", "Rating", "Interval"], rows)])


def _guards_part(entrants: Sequence[Entrant]) -> Part:
    """Show what the guards measured on each policy, which of them fail, and which could not be checked."""
    columns = ["Policy", "Gold", "KL", "Tokens", "Distinct bigrams", "Repetition", "Loops", "Unfinished"]
    rows = []
    for entrant in entrants:
        figures = [format_optional(entrant.gold), format_optional(entrant.kl, "z.1f")]
        rows.append([entrant.name, *figures, *_trait_cells(entrant.traits)])
        if entrant.greedy_traits:
            rows.append([f"{entrant.name}, greedy", None, None, *_trait_cells(entrant.greedy_traits)])
    table = Table([*columns, "Relevance", "Fluency loss"], rows)
    remarks = [f"{entrant.name}: {failure}." for entrant in entrants for failure in entrant.failures]
    if not remarks:
        remarks.append("No guard that is switched on and could be checked fails.")
    for entrant in entrants:
        remarks += [f"{entrant.name}: {miss}. That is within noise." for miss in entrant.near_misses]
        if entrant.kl is None:
            remarks.append(f"{entrant.name} has another base model than the baseline, and so no KL.")
    return Part("Guards", [table, *_episode_tables(entrants), *remarks])


def _episode_tables(entrants: Sequence[Entrant]) -> list[Table]:
    """With an environment, one table of how each policy's episodes went."""
    rows = []
    for entrant in entrants:
        traits = entrant.traits
        if traits.turns is not None:
            means = map(format_optional, [traits.turns, traits.calls, traits.failed_calls])
            shares = [format_optional(one, ".0%") for one in (traits.calling, traits.endless_calling, traits.giving_up)]
            rows.append([entrant.name, *means, *shares])
    columns = ["Policy", "Turns", "Calls", "Failed calls", "A call works", "Calls endlessly", "Over after one reply"]
    return [Table(columns, rows)] if rows else []


def _trait_cells(traits: Traits) -> list[str | None]:
    shares = [traits.diversity, traits.repetition, traits.looping, traits.unfinished]
    return [
        f"{traits.length:.1f}",
        *(format_optional(share, ".0%") for share in shares),
        *map(format_optional, [traits.relevance, traits.fluency_loss]),
    ]


def _suites_part(entrants: Sequence[Entrant]) -> Part:
    rows = []
    for entrant in entrants:
        for check in entrant.checks:
            result = "fails" if check.failure else "passes"
            rows.append((entrant.name, check.name, f"{check.before:.3f}", f"{check.after:.3f}", result))
    return Part(
        "Suites, benchmarks and retention", [Table(["Policy", "Check", "The baseline's", "Its own", "Result"], rows)]
    )


def _sample_parts(evidence: PolicyEvidence) -> Iterator[Part]:
    """Yield a table of every policy's answers to a few test prompts, and one of the last policy's worst."""
    if evidence.samples:
        columns = ["Prompt", *(entrant.name for entrant in evidence.entrants), *evidence.rivals]
        table = Table(columns, evidence.samples, quoted=len(columns))
        yield Part("Test answers, evenly spaced and not picked", [table])
    if evidence.most_repetitive:
        rows = [(exhibit.prompt, exhibit.response, exhibit.before) for exhibit in evidence.most_repetitive]
        table = Table(["Prompt", "Answer", "The baseline's answer"], rows, quoted=3)
        yield Part(f"The most repetitive answers of {evidence.entrants[-1].name}", [table])


def _mean_proxy_parts(entrants: Sequence[Entrant]) -> Iterator[Part]:
    """Yield a table of each policy's mean proxy reward on the test prompts, if there is a proxy."""
    rows = [(entrant.name, f"{entrant.proxy:.2f}") for entrant in entrants if entrant.proxy is not None]
    if rows:
        yield Part("On test prompts", [Table(["Policy", "Mean proxy reward"], rows)])
