"""One scored answer in each row, as in HelpSteer. The rows of one prompt make a comparison."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rlhf_core.data.conversations import parse_answers
from rlhf_core.data.layouts.fields import MAX_RESPONSES, Fields, parse_number
from rlhf_core.data.records import Comparison, Prompt, Response, Row, Vote, ranks_by_score
from rlhf_core.data.rows import BadRow, Skipped


@dataclass(frozen=True, slots=True)
class ScoredAnswer:
    prompt: Prompt
    response: Response
    score: float
    vote: Vote  # for who gave it
    extra: Row


def scored_answer(fields: Fields) -> ScoredAnswer:
    role = "score" if "score" in fields.columns else "ranks"
    fields.columns.require_clear(role)
    column = fields.columns.roles[role]
    if (number := parse_number(fields.row[column], f"'{column}'")) is None:
        raise BadRow(f"its '{column}' is empty")
    fields.note(f"Answers to one prompt are ranked by '{column}', {'highest' if role == 'score' else 'lowest'} first.")
    prompt, (response,) = parse_answers(fields.prompt(), [fields.content(fields.get("response"))])
    response = replace(response, model=fields.label(fields.get("model")))
    return ScoredAnswer(prompt, response, number if role == "score" else -number, fields.vote((0, 0)), fields.extra())


def group_scored(rows: list[tuple[str, ScoredAnswer]], skipped: list[Skipped]) -> Iterator[Comparison]:
    """Scores are compared only within one annotator and criterion. Each row's columns are kept, under `answers`."""
    groups: dict[object, list[tuple[str, ScoredAnswer]]] = {}
    for place, row in rows:
        groups.setdefault((row.prompt, row.vote.voter, row.vote.criterion), []).append((place, row))
    for group in groups.values():
        if not 2 <= len(group) <= MAX_RESPONSES:
            reason = f"its prompt has {len(group)} scored answer(s), and a comparison takes 2 to {MAX_RESPONSES}"
            skipped += [Skipped(place, reason) for place, _ in group]
            continue
        first, answers = group[0][1], [row for _, row in group]
        shared = {key: value for key, value in first.extra.items() if all(a.extra.get(key) == value for a in answers)}
        own = [{key: value for key, value in a.extra.items() if key not in shared} for a in answers]
        reasons = "\n".join(dict.fromkeys(a.vote.reason for a in answers if a.vote.reason)) or None
        vote = replace(first.vote, ranks=ranks_by_score([a.score for a in answers]), reason=reasons)
        yield Comparison(first.prompt, tuple(a.response for a in answers), (vote,), shared | {"answers": own})
