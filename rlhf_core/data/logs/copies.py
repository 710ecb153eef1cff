"""The file in which the traces of an MLflow experiment are kept between rounds, already redacted.

It is gzipped JSON Lines. The first line has the format, and each other line has one trace.
"""

import gzip
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from rlhf_core.data.logs.records import Feedback, Trace
from rlhf_core.data.records import Message, Response
from rlhf_core.errors import require_format

FORMAT = 1
TRACES_FILE = "traces.jsonl.gz"
STAMP = "stamp"  # the attribute that changes whenever a trace's feedback does


def write_copy(path: Path, traces: Iterable[Trace]) -> None:
    with gzip.GzipFile(path, "wb", compresslevel=3, mtime=0) as file:  # with no date, equal traces give equal bytes
        for row in chain([{"format": FORMAT}], map(asdict, traces)):
            file.write(json.dumps(row).encode() + b"\n")


def read_copy(path: Path) -> Iterator[Trace]:
    with gzip.open(path) as file:
        require_format(json.loads(file.readline())["format"], FORMAT, str(path))
        for row in map(json.loads, file):
            if isinstance(row["prompt"], list):
                row["prompt"] = tuple(Message(**message) for message in row["prompt"])
            row["feedback"] = tuple(Feedback(**one) for one in row["feedback"])
            row["beside"] = tuple(Response(one["text"], one["model"]) for one in row["beside"])
            yield Trace(**row)
