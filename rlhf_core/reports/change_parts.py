"""The parts of a policy report that say where a policy is worse, and how its answers have changed."""

from collections.abc import Iterator, Sequence

from rlhf_core.evaluation.changes.behaviour import Change
from rlhf_core.evaluation.policy_evidence import PolicyEvidence
from rlhf_core.reports.page import Block, Part, Table

CHANGES_IN_A_NOTE = 5
TITLES = {"form": "Answers that have", "opening": "Answers that open with", "phrase": "Answers with the phrase"}


def change_notes(evidence: PolicyEvidence) -> Iterator[str]:
    """Yield a sentence on the slices that got worse, and one on the clear changes, if there are any."""
    if not evidence.matches:
        return
    match = evidence.matches[-1]
    if worse := [str(part) for part in evidence.slices if part.is_worse]:
        yield f"{match.a} is worse than {match.b} on some prompts: {'; '.join(worse)}."
    if clear := [str(change) for change in evidence.changes if change.is_clear]:
        yield f"What changed since {match.b}, as shares of the answers: {'; '.join(clear[:CHANGES_IN_A_NOTE])}."


def change_parts(evidence: PolicyEvidence) -> Iterator[Part]:
    """Yield the win rates by slice, and the changes in behaviour with their examples."""
    match = evidence.matches[-1]
    if evidence.slices:
        rows = [
            (part.column, part.value, part.win_rate.count, part.win_rate, "worse" if part.is_worse else None)
            for part in evidence.slices
        ]
        meaning = "A slice is called worse only if luck would not explain that in any of so many."
        table = Table(["Column", "Value", "Prompts", "Wins", "Finding"], rows)
        yield Part(f"Win rates by slice: {match.a} against {match.b}", [meaning, table])
    if evidence.changes:
        blocks: list[Block] = ["The largest changes of each kind. One that is not clear may be luck."]
        for kind, title in TITLES.items():
            if changes := [change for change in evidence.changes if change.kind == kind]:
                blocks += _change_tables(title, changes, before=match.b, after=match.a)
        yield Part("What changed", blocks)


def _change_tables(title: str, changes: Sequence[Change], before: str, after: str) -> list[Table]:
    figures = [
        (one.name, f"{one.before:.0%}", f"{one.after:.0%}", "clear" if one.is_clear else None) for one in changes
    ]
    examples = [
        (one.name, one.example.prompt, one.example.before, one.example.response) for one in changes if one.example
    ]
    tables = [Table([title, before, after, "Change"], figures)]
    if examples:
        tables.append(Table([title, "Prompt", before, after], examples, quoted=3, folded="An example of each"))
    return tables
