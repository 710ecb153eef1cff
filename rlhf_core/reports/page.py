"""A report as data, and as one HTML file that runs nothing and loads nothing."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from rlhf_core.console import printable

LONGEST_CELL = 1500
Tone = Literal["good", "bad", "neutral"]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    quoted: int = 0  # how many of the last columns hold users' or models' text
    folded: str | None = None  # a title, behind which it starts hidden


@dataclass(frozen=True)
class Picture:
    name: str
    description: str
    png: bytes


@dataclass(frozen=True)
class Part:
    title: str
    blocks: Sequence[str | Table | Picture]


@dataclass(frozen=True)
class Panel:
    """What the proxy says of itself never shares a panel with what is independent of it."""

    kind: Literal["alarms", "independent", "proxy"]
    title: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Page:
    title: str
    verdict: str
    tone: Tone
    notes: Sequence[str] = field(default_factory=list)
    panels: Sequence[Panel] = field(default_factory=list)

    def pictures(self) -> Iterator[Picture]:
        blocks = (block for panel in self.panels for part in panel.parts for block in part.blocks)
        return (block for block in blocks if isinstance(block, Picture))

    def html(self) -> str:
        return _template().render(page=self)

    def summary(self) -> str:
        """In Markdown: the verdict, the notes, and the first table of each panel."""
        lines = [f"# {plain(self.title)}", f"**{plain(self.verdict)}**", *map(plain, self.notes)]
        for panel in self.panels:
            tables = [b for part in panel.parts for b in part.blocks if isinstance(b, Table) and not b.quoted]
            lines += [f"## {plain(panel.title)}", markdown_table(tables[0])] if tables else []
        return "\n\n".join(lines)


def cell(value: object) -> str:
    text = "-" if value is None else printable(str(value))
    return text if len(text) <= LONGEST_CELL else f"{text[:LONGEST_CELL]}…"


def plain(value: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|#~&!$]|:(?=//))", r"\\\1", " ".join(cell(value).split()))


def markdown_table(table: Table) -> str:
    rows = [map(plain, table.columns), ["---"] * len(table.columns), *(map(plain, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def shown(value: float | None, form: str = ".2f") -> str | None:
    return None if value is None else format(value, form)


@cache
def _template() -> Template:
    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"cell": cell, "base64": lambda content: b64encode(content).decode()}
    environment.tests |= {"table": lambda block: isinstance(block, Table)}
    return environment.get_template("page.html")
