"""Comparisons and splits as they are stored."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlhf_core.atomic import atomic_path
from rlhf_core.data.records import Comparison, Message, Prompt, Response, Row, Vote, as_dicts
from rlhf_core.data.splits import Split, SplitPrompt
from rlhf_core.errors import require_format

FORMAT = 1
_TEXT = pa.string()
_PROMPT = [("text", _TEXT), ("messages", pa.list_(pa.struct([("role", _TEXT), ("content", _TEXT)]))), ("extra", _TEXT)]
_VOTE = [
    ("ranks", pa.list_(pa.int32())),
    ("voter_kind", _TEXT),
    ("voter", _TEXT),
    ("strength", pa.float64()),
    ("criterion", _TEXT),
    ("reason", _TEXT),
]
_RESPONSE = [("text", _TEXT), ("model", _TEXT)]
_COMPARISON = [*_PROMPT, ("responses", pa.list_(pa.struct(_RESPONSE))), ("votes", pa.list_(pa.struct(_VOTE)))]
_SPLIT = [*_PROMPT, ("side", _TEXT), ("family", _TEXT), ("in_pool", pa.bool_())]


def write_comparisons(path: Path, comparisons: Sequence[Comparison]) -> None:
    rows = [
        _columns(c.prompt, c.extra) | {"responses": list(map(asdict, c.responses)), "votes": list(map(asdict, c.votes))}
        for c in comparisons
    ]
    _write(path, rows, _COMPARISON)


def read_comparisons(path: Path) -> list[Comparison]:
    return [
        Comparison(
            _prompt(row),
            tuple(Response(**response) for response in row["responses"]),
            tuple(Vote(**vote | {"ranks": tuple(vote["ranks"])}) for vote in row["votes"]),
            json.loads(row["extra"]),
        )
        for row in _read(path)
    ]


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
    return row["text"] if row["messages"] is None else tuple(Message(**message) for message in row["messages"])


def _write(path: Path, rows: Sequence[Row], fields: list[Any]) -> None:
    table = pa.Table.from_pylist(rows, pa.schema(fields, metadata={"rlhf.format": str(FORMAT)}))
    with atomic_path(path) as draft:
        pq.write_table(table, draft, compression="zstd")


def _read(path: Path) -> list[dict[str, Any]]:
    table = pq.ParquetFile(path).read()
    require_format(int(table.schema.metadata[b"rlhf.format"]), FORMAT, str(path))
    return table.to_pylist()
