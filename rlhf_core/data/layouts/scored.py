"""The layout with one scored answer in each row, as in HelpSteer. The rows of one prompt make a comparison."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from rlhf_core.data.conversations import parse_answers
from rlhf_core.data.layouts.fields import MAX_RESPONSES, Fields, parse_label, parse_number
from rlhf_core.data.records import Comparison, Prompt, Response, Row, Vote, ranks_by_score
from rlhf_core.data.rows import BadRow, Skipped


@dataclass(frozen=True, slots=True)
class ScoredAnswer:
    """One row's answer and score, before it is grouped with the other answers to its prompt."""

    prompt: Prompt
    response: Response
    score: float  # higher is better
    vote: Vote  # says who gave the score and why; its ranks are placeholders
    extra: Row


def scored_answer(fields: Fields) -> ScoredAnswer:
    """Read a row with one answer and its score or rank."""
    higher_is_better = "score" in fields.columns
    role = "score" if higher_is_better else "ranks"
    fields.columns.require_unambiguous(role)
    column = fields.columns.roles[role]
    number = parse_number(fields.peek(role), f"'{column}'")
    if number is None:
        raise BadRow(f"its '{column}' is empty")
    fields.note(f"Answers to one prompt are ranked by '{column}', {'highest' if higher_is_better else 'lowest'} first.")
    answer = fields.decode_conversation(fields.get("response"))
    prompt, (response,) = parse_answers(fields.prompt(), [answer])
    return ScoredAnswer(
        prompt=prompt,
        response=replace(response, model=parse_label(fields.get("model"))),
        score=number if higher_is_better else -number,
        vote=fields.vote((0, 0)),
        extra=fields.extra(),
    )


def group_scored(rows: list[tuple[str, ScoredAnswer]], skipped: list[Skipped]) -> Iterator[Comparison]:
    """Yield a comparison for each prompt, annotator and criterion, since scores are comparable only within those.

    `rows` are answers with their places. Those whose group has too few or too many answers are added to `skipped`.
    """
    groups: dict[Hashable, list[tuple[str, ScoredAnswer]]] = {}
    for place, answer in rows:
        key = (answer.prompt, answer.vote.voter, answer.vote.criterion)
        groups.setdefault(key, []).append((place, answer))
    for group in groups.values():
        if 2 <= len(group) <= MAX_RESPONSES:
            yield _comparison([answer for _, answer in group])
        else:
            reason = f"its prompt has {len(group)} scored answer(s), and a comparison takes 2 to {MAX_RESPONSES}"
            skipped.extend(Skipped(place, reason) for place, _ in group)


def _comparison(answers: list[ScoredAnswer]) -> Comparison:
    """Return the comparison with one vote that ranks the answers by their scores."""
    first = answers[0]
    ranks = ranks_by_score([answer.score for answer in answers])
    distinct_reasons = dict.fromkeys(answer.vote.reason for answer in answers if answer.vote.reason)
    vote = replace(first.vote, ranks=ranks, reason="\n".join(distinct_reasons) or None)
    responses = tuple(answer.response for answer in answers)
    return Comparison(first.prompt, responses, (vote,), _extra_columns(answers))


def _extra_columns(answers: list[ScoredAnswer]) -> Row:
    """Return the extra columns on which all the rows agree and, under `answers`, each row's other columns."""
    shared = {}
    for name, value in answers[0].extra.items():
        if all(answer.extra.get(name) == value for answer in answers):
            shared[name] = value
    differing = []
    for answer in answers:
        differing.append({name: value for name, value in answer.extra.items() if name not in shared})
    return shared | {"answers": differing}
