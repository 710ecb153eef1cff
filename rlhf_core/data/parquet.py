"""Comparisons, demonstrations and splits as they are stored."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlhf_core.atomic import atomic_path
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, Message, Prompt, Response, Row, Vote, as_dicts
from rlhf_core.data.splits import Split, SplitPrompt
from rlhf_core.errors import require_format

FORMAT = 1
SPLIT_FILE, ANSWERS_FILE = "prompts.parquet", "demonstrations.parquet"
_TEXT = pa.string()
_MESSAGES = pa.list_(pa.struct([("role", _TEXT), ("content", _TEXT)]))
_PROMPT = [("text", _TEXT), ("messages", _MESSAGES), ("extra", _TEXT)]
_VOTE = [
    ("ranks", pa.list_(pa.int32())),
    ("voter_kind", _TEXT),
    ("voter", _TEXT),
    ("strength", pa.float64()),
    ("criterion", _TEXT),
    ("reason", _TEXT),
    ("shown", pa.list_(pa.int32())),
    ("source", _TEXT),
    ("extra", _TEXT),
]
_RESPONSE = [("text", _TEXT), ("model", _TEXT), ("lead_up", _MESSAGES)]
_COMPARISON = [*_PROMPT, ("responses", pa.list_(pa.struct(_RESPONSE))), ("votes", pa.list_(pa.struct(_VOTE)))]
_SPLIT = [*_PROMPT, ("side", _TEXT), ("family", _TEXT), ("in_pool", pa.bool_())]
_ROWS_PER_GROUP = 8192


def write_comparisons(path: Path, comparisons: Sequence[Comparison]) -> None:
    def response(r: Response) -> Row:
        return {"text": r.text, "model": r.model, "lead_up": as_dicts(r.lead_up)}

    def vote(v: Vote) -> Row:
        return {name: getattr(v, name) for name, _ in _VOTE} | {"extra": json.dumps(v.extra) if v.extra else None}

    rows = (
        _columns(c.prompt, c.extra) | {"responses": list(map(response, c.responses)), "votes": list(map(vote, c.votes))}
        for c in comparisons
    )
    _write(path, rows, _COMPARISON)


def read_comparisons(path: Path) -> list[Comparison]:
    def response(r: Row) -> Response:
        return Response(r["text"], r["model"], _messages(r.get("lead_up", ())))

    def vote(v: dict[str, Any]) -> Vote:
        shown, extra = v.get("shown"), v.get("extra")
        v.update(ranks=tuple(v["ranks"]), shown=shown and tuple(shown), extra=extra and json.loads(extra))
        return Vote(**v)

    return [
        Comparison(
            _prompt(r), tuple(map(response, r["responses"])), tuple(map(vote, r["votes"])), json.loads(r["extra"])
        )
        for r in _read(path)
    ]


def write_answers(path: Path, answers: Sequence[AnsweredPrompt]) -> None:
    _write(
        path, (_columns(a.prompt, a.extra) | {"response": a.response} for a in answers), [*_PROMPT, ("response", _TEXT)]
    )


def read_stored_answers(path: Path) -> list[AnsweredPrompt]:
    return [AnsweredPrompt(_prompt(r), json.loads(r["extra"]), response=r["response"]) for r in _read(path)]


def write_split(path: Path, split: Split) -> None:
    rows = [
        _columns(row.prompt, row.extra) | {"side": row.side, "family": row.family, "in_pool": row.in_pool}
        for row in split.prompts
    ]
    _write(path, rows, _SPLIT)


def read_split(path: Path) -> Split:
    return Split(
        [
            SplitPrompt(_prompt(r), json.loads(r["extra"]), side=r["side"], family=r["family"], in_pool=r["in_pool"])
            for r in _read(path)
        ]
    )


def _columns(prompt: Prompt, extra: Row) -> dict[str, Any]:
    return {"extra": json.dumps(extra)} | (
        {"text": prompt} if isinstance(prompt, str) else {"messages": as_dicts(prompt)}
    )


def _prompt(row: Row) -> Prompt:
    return row["text"] if row["messages"] is None else _messages(row["messages"])


def _messages(rows: Iterable[Row]) -> tuple[Message, ...]:
    return tuple(Message(**row) for row in rows)


def _write(path: Path, rows: Iterable[Row], fields: list[Any]) -> None:
    schema, rows = pa.schema(fields, metadata={"rlhf.format": str(FORMAT)}), iter(rows)
    with atomic_path(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        while group := list(islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        require_format(int(file.schema_arrow.metadata[b"rlhf.format"]), FORMAT, str(path))
        for batch in file.iter_batches(_ROWS_PER_GROUP):
            yield from batch.to_pylist()
