"""The panel that opens a round's report, with what a person needs in order to decide whether to ship."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlhf_core.evaluation.policy_evidence import PolicyEvidence
from rlhf_core.evaluation.rewards.audit import JudgeAudit
from rlhf_core.evaluation.suites import Regression
from rlhf_core.labelling.overview import Overview
from rlhf_core.reports.audit_parts import audit_part
from rlhf_core.reports.page import Panel, Part, Table, format_optional


@dataclass(frozen=True)
class Circumstances:
    """What is known of a round beyond its measurements."""

    date: str
    models: Mapping[str, str]  # each model's name, by its role
    voters: Mapping[str, int]  # the number of votes, by who cast them
    links: Mapping[str, str]
    peoples_test: Overview | None = None  # if people were the gold judge, or confirmed its verdict
    audits: Mapping[str, JudgeAudit] = field(default_factory=dict)  # of models against people, by a name for each


def review_panel(
    circumstances: Circumstances, limits: Mapping[str, object], evidence: PolicyEvidence, about_reward: str
) -> Panel:
    """Lay out the round's facts, its limits, and the answers that got worse."""
    facts = [("Date", circumstances.date), *circumstances.models.items()]
    if evidence.test:
        level = f"p = {evidence.test.signs.p_value:.2g}, with an error level of {evidence.test.alpha:.2g}, one-sided"
        facts.append(("The test against the champion", f"{level}, on {evidence.test.signs.prompts:,} prompts"))
    votes = ", ".join(f"{voter} {count:,}" for voter, count in circumstances.voters.items())
    facts.append(("Votes that it learned from", votes or "none"))
    facts.append(("The reward", about_reward or "No accuracy was measured, and no weakness found."))
    parts = [
        Part("The round", [Table(["What", "Which"], facts)]),
        Part("Guards and limits", [_limits_in_words(limits)]),
    ]
    if circumstances.peoples_test:
        parts.insert(1, _judges_part(circumstances.peoples_test))
    if circumstances.audits:
        parts.append(audit_part(circumstances.audits))
    if evidence.regressions:
        parts.append(regressions_part(evidence.regressions))
    return Panel("review", "For the reviewer", parts)


def _judges_part(test: Overview) -> Part:
    """Show the people who decided the test, and what they were asked."""
    rows = []
    for person in test.people:
        habits = person.habits
        agreement = None if habits.agreement is None else f"{habits.agreement:.0%} of {habits.shared_pairs}"
        remarks = ["Excluded, and not counted"] if person.excluded_by else habits.flags
        if habits.votes or habits.skips:
            rows.append((person.name, habits.votes, habits.ties, habits.skips, agreement, "; ".join(remarks) or None))
    paragraphs = [f"Their rubric: {test.rubric}" if test.rubric else "They had no rubric."]
    for other in test.other_rubrics:
        fate = "which the lead kept" if other.kept else "which are set aside"
        paragraphs.append(f"{other.votes:,} vote(s), {fate}, were given under another: {other.text or 'none'}")
    table = Table(["Person", "Votes", "Ties", "Skips", "Agreement with the others", "Remarks"], rows)
    return Part("Who decided the test", [*paragraphs, table])


def regressions_part(regressions: Sequence[Regression]) -> Part:
    """Show each prompt that got worse, with both answers."""
    rows = []
    for one in regressions:
        where = f"Must pass, in {one.where}" if one.blocks else f"In {one.where}"
        scores = " to ".join(format_optional(text.score) or "none" for text in (one.before, one.after))
        rows.append((where, scores, one.prompt, one.before.text, one.after.text))
    columns = ["Where", "Score", "Prompt", "The champion's answer", "The candidate's"]
    return Part("The worst regressions", [Table(columns, rows, quoted=3)])


def _limits_in_words(limits: Mapping[str, object]) -> str:
    on = [key if value is True else f"{key} {value}" for key, value in limits.items() if not _is_off(value)]
    off = [key for key, value in limits.items() if _is_off(value)]
    return f"On: {', '.join(on) or 'none'}. Off: {', '.join(off) or 'none'}."


def _is_off(value: object) -> bool:
    return value is None or value is False  # a limit of 0 is on
