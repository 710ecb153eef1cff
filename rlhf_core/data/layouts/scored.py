"""The layout with one scored answer in each row, as in HelpSteer. The rows of one prompt make a comparison.

A thumb is a score of 1 or 0 that also stands alone, as a rating.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rlhf_core.data.layouts.conversations import parse_answers
from rlhf_core.data.layouts.fields import MAX_RESPONSES, Fields, decode_list, is_blank, parse_label, parse_number
from rlhf_core.data.layouts.thumbs import parse_thumb
from rlhf_core.data.records import Comparison, Prompt, Response, Row, Vote, ranks_by_score
from rlhf_core.data.rows import BadRow, BadSource, Reading, Skipped

GOOD_FROM_HINT = "give the score from which an answer is good, as `--good-from SCORE` (in a recipe, `good_from`)"


@dataclass(frozen=True, slots=True)
class ScoredAnswer:
    """One row's answer and score, before it is grouped with the other answers to its prompt."""

    prompt: Prompt
    response: Response
    score: float  # higher is better
    vote: Vote  # says who gave the score and why; its ranks are placeholders
    extra: Row
    is_thumb: bool = False
    cell: str = ""  # a thumb, as the file spells it


def scored_answer(fields: Fields) -> list[ScoredAnswer]:
    """Read a row with one answer and its score or rank, or a list with those of several people."""
    role = "score" if "score" in fields.columns else "ranks"
    fields.columns.require_unambiguous(role)
    column = fields.columns.roles[role]
    return [with_score(fields, column, value, lowest_wins=role == "ranks") for value in verdicts_in(fields, column)]


def verdicts_in(fields: Fields, column: str) -> list[Any]:
    """Return the one value in a cell, or each of a list of them. Raise `BadRow` if there is none."""
    cell = decode_list(fields.row[column])
    values = [value for value in (cell if isinstance(cell, list) else [cell]) if not is_blank(value)]
    if not values:
        raise BadRow(f"its '{column}' is empty")
    return values


def with_score(fields: Fields, column: str, value: Any, *, lowest_wins: bool = False) -> ScoredAnswer:
    """Read the row's answer with one value of this column: a number, or a word for good or bad."""
    is_a_word = isinstance(value, str) and not any(map(str.isdigit, value)) and value.lower() not in ("true", "false")
    if is_a_word and parse_thumb(value) is not None:
        return one_answer(fields, score=float(parse_thumb(value) is True), is_thumb=True)
    number = parse_number(value, f"'{column}'")
    assert number is not None
    if lowest_wins and fields.settings.good_from is not None:
        raise BadSource(f"`good_from` is for scores, and '{column}' holds ranks. Remove it.")
    fields.note(f"Answers to one prompt are ranked by '{column}', {'lowest' if lowest_wins else 'highest'} first.")
    return one_answer(fields, score=-number if lowest_wins else number)


def one_answer(fields: Fields, score: float, *, is_thumb: bool = False) -> ScoredAnswer:
    """Read a row's answer, which is in a column of its own or at the end of the row's conversation."""
    if "response" in fields.columns:
        prompt, (response,) = parse_answers(fields.prompt(), [fields.decode_conversation(fields.get("response"))])
    else:
        prompt, (response,) = parse_answers(None, [fields.decode_conversation(fields.get("prompt"))])
    return ScoredAnswer(
        prompt=fields.with_system_and_tools(prompt),
        response=replace(response, model=parse_label(fields.get("model"))),
        score=score,
        vote=fields.vote((0, 0)),
        extra=fields.extra(),
        is_thumb=is_thumb,
    )


def group_scored(
    rows: list[tuple[str, ScoredAnswer]], reading: Reading[Comparison], good_from: float | None = None
) -> Iterator[Comparison]:
    """Yield the comparisons and the ratings that answers with scores or thumbs give. `rows` has their places too.

    With `good_from`, each score is also a rating.
    """
    if {answer.cell for _, answer in rows if answer.is_thumb} == {"-1", "0", "1"}:
        reason = "its verdict is 0, which beside 1 and -1 means no vote"
        reading.skipped.extend(Skipped(place, reason) for place, answer in rows if answer.cell == "0")
        rows = [(place, answer) for place, answer in rows if answer.cell != "0"]
    thumbs = [answer for _, answer in rows if answer.is_thumb]
    scored = [(place, answer) for place, answer in rows if not answer.is_thumb]
    scores_are_thumbs = {answer.score for _, answer in scored} in ({0, 1}, {-1, 1})
    yield from _ranked_by_score(scored, [] if scores_are_thumbs or good_from is not None else reading.skipped)
    yield from _good_against_bad(thumbs)
    if good_from is not None:
        thumbs += [replace(answer, score=float(answer.score >= good_from)) for _, answer in scored]
    elif scores_are_thumbs:
        reading.note("The scores take only two values, so each is also a rating: good or bad.")
        thumbs += [answer for _, answer in scored]
    for answer in thumbs:
        vote = replace(answer.vote, ranks=(0,), good=answer.score > 0)
        yield Comparison(answer.prompt, (answer.response,), (vote,), answer.extra)


def _ranked_by_score(rows: list[tuple[str, ScoredAnswer]], skipped: list[Skipped]) -> Iterator[Comparison]:
    """Yield a comparison for each prompt, annotator and criterion, since scores are comparable only within those.

    Answers whose group has too few or too many of them are added to `skipped`.
    """
    groups: dict[Hashable, list[tuple[str, ScoredAnswer]]] = {}
    for place, answer in rows:
        key = (answer.prompt, answer.vote.voter, answer.vote.criterion)
        groups.setdefault(key, []).append((place, answer))
    for group in groups.values():
        answers = _with_mean_scores([answer for _, answer in group])
        if 2 <= len(answers) <= MAX_RESPONSES:
            yield _comparison(answers)
        else:
            reason = f"its prompt has {len(answers)} scored answer(s), and a comparison takes 2 to {MAX_RESPONSES}"
            if len(answers) == 1:
                reason += f". To make a rating of a lone answer, {GOOD_FROM_HINT}"
            skipped.extend(Skipped(place, reason) for place in dict.fromkeys(place for place, _ in group))


def _with_mean_scores(answers: list[ScoredAnswer]) -> list[ScoredAnswer]:
    """Return each different answer once, with the mean of its scores."""
    by_text: dict[Hashable, list[ScoredAnswer]] = {}
    for answer in answers:
        by_text.setdefault((answer.response.text, answer.response.lead_up), []).append(answer)
    return [replace(same[0], score=fmean(answer.score for answer in same)) for same in by_text.values()]


def _good_against_bad(thumbs: list[ScoredAnswer]) -> Iterator[Comparison]:
    """Yield pairs of a good and a bad answer to one prompt.

    Each answer is paired with the first of the other kind, so a common prompt gives about as many pairs as it has
    answers, and a file that grows keeps the pairs that it had.
    """
    groups: dict[Hashable, list[ScoredAnswer]] = {}
    for answer in thumbs:
        groups.setdefault((answer.prompt, answer.vote.criterion), []).append(answer)
    for group in groups.values():
        good = [answer for answer in group if answer.score]
        bad = [answer for answer in group if not answer.score]
        if not good or not bad:
            continue
        for winner, loser in [*((answer, bad[0]) for answer in good), *((good[0], answer) for answer in bad[1:])]:
            if winner.response.text != loser.response.text:
                yield _comparison([winner, loser])


def _comparison(answers: list[ScoredAnswer]) -> Comparison:
    """Return the comparison with one vote that ranks the answers by their scores."""
    first = answers[0]
    ranks = ranks_by_score([answer.score for answer in answers])
    distinct_reasons = dict.fromkeys(answer.vote.reason for answer in answers if answer.vote.reason)
    voter = first.vote.voter if all(answer.vote.voter == first.vote.voter for answer in answers) else None
    vote = replace(first.vote, ranks=ranks, voter=voter, reason="\n".join(distinct_reasons) or None)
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
