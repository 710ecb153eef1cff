"""Writes and reads the Parquet files in which comparisons, demonstrations and splits are stored."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, Message, Prompt, Response, Row, Vote, as_dicts
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.errors import require_format
from rlhf_core.runtime.atomic import atomic_path

FORMAT = 2  # 2 added ratings, a vote's confidence and origins, and messages that define tools
COMPARISONS_FILE = "comparisons.parquet"
SPLIT_FILE = "prompts.parquet"
ANSWERS_FILE = "demonstrations.parquet"
_ROWS_PER_GROUP = 8192

_TEXT = pa.string()
_MESSAGES = pa.list_(pa.struct([("role", _TEXT), ("content", _TEXT)]))
# A prompt is in either `text` or `messages`. Extra columns vary from row to row, so they are stored as JSON.
_PROMPT_FIELDS = [("text", _TEXT), ("messages", _MESSAGES), ("extra", _TEXT)]
_VOTE_FIELDS = [
    ("ranks", pa.list_(pa.int32())),
    ("voter_kind", _TEXT),
    ("voter", _TEXT),
    ("strength", pa.float64()),
    ("criterion", _TEXT),
    ("reason", _TEXT),
    ("shown", pa.list_(pa.int32())),
    ("source", _TEXT),
    ("extra", _TEXT),
    ("good", pa.bool_()),
    ("confidence", pa.float64()),
    ("origins", pa.list_(_TEXT)),
]
_RESPONSE_FIELDS = [("text", _TEXT), ("model", _TEXT), ("lead_up", _MESSAGES)]
_COMPARISON_FIELDS = [
    *_PROMPT_FIELDS,
    ("responses", pa.list_(pa.struct(_RESPONSE_FIELDS))),
    ("votes", pa.list_(pa.struct(_VOTE_FIELDS))),
]
_ANSWER_FIELDS = [*_PROMPT_FIELDS, ("response", _TEXT)]
_SPLIT_FIELDS = [*_PROMPT_FIELDS, ("side", _TEXT), ("family", _TEXT), ("in_pool", pa.bool_())]


def write_comparisons(path: Path, comparisons: Sequence[Comparison]) -> None:
    """Store comparisons, one in each row."""
    _write_rows(path, map(_comparison_row, comparisons), _COMPARISON_FIELDS)


def read_comparisons(path: Path) -> list[Comparison]:
    """Return the comparisons that `write_comparisons` stored."""
    comparisons = []
    for row in _read_rows(path):
        responses = tuple(map(_stored_response, row["responses"]))
        votes = tuple(map(_stored_vote, row["votes"]))
        comparisons.append(Comparison(_stored_prompt(row), responses, votes, json.loads(row["extra"])))
    return comparisons


def write_answers(path: Path, answers: Sequence[AnsweredPrompt]) -> None:
    """Store demonstrations, each a prompt and its answer."""
    rows = (_prompt_columns(answer.prompt, answer.extra) | {"response": answer.response} for answer in answers)
    _write_rows(path, rows, _ANSWER_FIELDS)


def read_stored_answers(path: Path) -> list[AnsweredPrompt]:
    """Return the demonstrations that `write_answers` stored."""
    return [
        AnsweredPrompt(_stored_prompt(row), json.loads(row["extra"]), response=row["response"])
        for row in _read_rows(path)
    ]


def write_split(path: Path, split: Split) -> None:
    """Store a split's prompts in their order, each with its side and family."""
    rows = (
        _prompt_columns(row.prompt, row.extra) | {"side": row.side, "family": row.family, "in_pool": row.in_pool}
        for row in split.prompts
    )
    _write_rows(path, rows, _SPLIT_FIELDS)


def read_split(path: Path) -> Split:
    """Return the split that `write_split` stored."""
    prompts = []
    for row in _read_rows(path):
        prompt = _stored_prompt(row)
        extra = json.loads(row["extra"])
        prompts.append(SplitPrompt(prompt, extra, side=row["side"], family=row["family"], in_pool=row["in_pool"]))
    return Split(prompts)


def _prompt_columns(prompt: Prompt, extra: Row) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt, "extra": json.dumps(extra)}
    return {"messages": as_dicts(prompt), "extra": json.dumps(extra)}


def _comparison_row(comparison: Comparison) -> Row:
    row = _prompt_columns(comparison.prompt, comparison.extra)
    row["responses"] = [
        {"text": response.text, "model": response.model, "lead_up": as_dicts(response.lead_up)}
        for response in comparison.responses
    ]
    row["votes"] = [_vote_columns(vote) for vote in comparison.votes]
    return row


def _vote_columns(vote: Vote) -> Row:
    columns = {name: getattr(vote, name) for name, _ in _VOTE_FIELDS}
    columns["extra"] = json.dumps(vote.extra) if vote.extra else None
    return columns


def _stored_prompt(row: Row) -> Prompt:
    return row["text"] if row["messages"] is None else _stored_messages(row["messages"])


def _stored_messages(messages: Iterable[Row]) -> tuple[Message, ...]:
    return tuple(Message(**message) for message in messages)


def _stored_response(columns: Row) -> Response:
    lead_up = _stored_messages(columns.get("lead_up", ()))  # older files lack it
    return Response(columns["text"], columns["model"], lead_up)


def _stored_vote(columns: Row) -> Vote:
    fields = dict(columns)  # those that older files lack keep their defaults
    fields["ranks"] = tuple(fields["ranks"])
    fields["origins"] = tuple(fields.get("origins", ()))
    if fields.get("shown"):
        fields["shown"] = tuple(fields["shown"])
    if fields.get("extra"):
        fields["extra"] = json.loads(fields["extra"])
    return Vote(**fields)


def _write_rows(path: Path, rows: Iterator[Row], fields: list[Any]) -> None:
    """Write rows a group at a time, so that only one group is ever held in Arrow's form."""
    schema = pa.schema(fields, metadata={"rlhf.format": str(FORMAT)})
    with atomic_path(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        while True:
            group = list(islice(rows, _ROWS_PER_GROUP))
            if not group:
                break
            writer.write_table(pa.Table.from_pylist(group, schema))


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        require_format(int(file.schema_arrow.metadata[b"rlhf.format"]), FORMAT, str(path))
        for batch in file.iter_batches(_ROWS_PER_GROUP):
            yield from batch.to_pylist()
