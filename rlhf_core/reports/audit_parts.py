"""The part of a report that sets judges against people."""

from collections.abc import Mapping

from rlhf_core.evaluation.rewards.audit import JudgeAudit, Leaning
from rlhf_core.reports.page import Block, Part, Table, format_optional

MOST_WIN_RATES = 20


def audit_part(audits: Mapping[str, JudgeAudit]) -> Part:
    """Show each audit in a row, under its name, and then the win rates on which the judge and people differ most."""
    others = "people" if all(audit.by_people for audit in audits.values()) else "the voters"
    rows = []
    rates = []
    for name, audit in audits.items():
        agreement = f"{audit.agreement} of {audit.agreement.count:,}"
        with_ties = f"{audit.agreement_with_ties:.1%} of {audit.votes:,}"
        rows.append((name, agreement, with_ties, _leaning(audit.longer), _leaning(audit.first_shown)))
        for rate in audit.win_rates[:MOST_WIN_RATES]:
            figures = f"{rate.judge:.1%}", f"{rate.people:.1%}", f"{100 * rate.gap:+z.1f}"
            rates.append((name, rate.a, rate.b, rate.votes, *figures))
    columns = ["Judge", "Agreement without ties", "With ties", "Picks the longer", "Picks the first shown"]
    meaning = f"On pairs that both have judged. In brackets after a leaning is that of {others}."
    blocks: list[Block] = [meaning, Table(columns, rows)]
    if rates:
        columns = ["Judge", "Policy", "Against", "Votes", "Wins, by the judge", f"By {others}", "Gap in points"]
        blocks.append(Table(columns, rates))
    return Part(f"The judge against {others}", blocks)


def _leaning(leaning: Leaning) -> str:
    judge, people = (format_optional(share, ".0%") or "not known" for share in (leaning.judge, leaning.people))
    return f"{judge} ({people})"
