"""A report as data, and as one HTML file that runs nothing and loads nothing.

A page holds panels, a panel holds titled parts, and a part holds blocks: paragraphs, tables and pictures.
"""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from rlhf_core.runtime.console import printable

MAX_CELL_LENGTH = 50_000  # far more than a whole answer: it only keeps a page of odd data openable
# The characters that Markdown gives a meaning, and the colon that would turn a URL into a link.
_MARKDOWN_SYNTAX = re.compile(r"([\\`*_\[\]<>|#~&!$]|:(?=//))")

Tone = Literal["good", "bad", "neutral"]  # sets the colour of a page's header


@dataclass(frozen=True)
class Table:
    """A table of a report. Its values are shown by `cell`."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    quoted: int = 0  # how many of the last columns hold users' or models' text
    folded: str | None = None  # if given, the table starts hidden behind this title


@dataclass(frozen=True)
class Picture:
    """A rendered figure, with a name for its file and a description for those who cannot see it."""

    name: str
    description: str
    png: bytes


Block = str | Table | Picture  # a string is a paragraph


@dataclass(frozen=True)
class Part:
    """A heading, and the blocks under it."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Panel:
    """A coloured section of a page.

    What the proxy (the reward being optimised) says of itself never shares a panel with what is independent of it.
    """

    kind: Literal["review", "alarms", "independent", "proxy"]
    title: str
    parts: Sequence[Part]

    def blocks(self) -> list[Block]:
        """Return the blocks of all its parts, in order."""
        return [block for part in self.parts for block in part.blocks]


@dataclass(frozen=True)
class Page:
    """A whole report: a header with the verdict and the notes, and then the panels."""

    title: str
    verdict: str
    tone: Tone
    notes: Sequence[str] = field(default_factory=list)
    panels: Sequence[Panel] = field(default_factory=list)
    links: Mapping[str, str] = field(default_factory=dict)  # addresses, by the text that is shown

    def pictures(self) -> Iterator[Picture]:
        """Yield every picture on the page, in order."""
        for panel in self.panels:
            for block in panel.blocks():
                if isinstance(block, Picture):
                    yield block

    def html(self) -> str:
        """Render the page as one HTML document, with its pictures inside it."""
        return _template().render(page=self)

    def summary(self) -> str:
        """Render a short form in Markdown: the verdict, the notes, and each panel's first table that quotes no text."""
        paragraphs = [f"# {escape_markdown(self.title)}", f"**{escape_markdown(self.verdict)}**"]
        paragraphs += [escape_markdown(note) for note in self.notes]
        for panel in self.panels:
            tables = [block for block in panel.blocks() if isinstance(block, Table) and not block.quoted]
            if tables:
                paragraphs.append(f"## {escape_markdown(panel.title)}")
                paragraphs.append(markdown_table(tables[0]))
        return "\n\n".join(paragraphs)


def cell(value: object) -> str:
    """Return a value as printable text of limited length. None becomes a dash."""
    if value is None:
        return "-"
    text = printable(str(value))
    if len(text) > MAX_CELL_LENGTH:
        return f"{text[:MAX_CELL_LENGTH]}…"
    return text


def escape_markdown(value: object) -> str:
    """Return a value as one line of text, escaped so that Markdown shows it as it is."""
    one_line = " ".join(cell(value).split())
    return _MARKDOWN_SYNTAX.sub(r"\\\1", one_line)


def markdown_table(table: Table) -> str:
    """Render a table in Markdown, with every value escaped."""
    rule = ["---"] * len(table.columns)
    return "\n".join(_markdown_row(row) for row in [table.columns, rule, *table.rows])


def _markdown_row(values: Iterable[object]) -> str:
    cells = " | ".join(escape_markdown(value) for value in values)
    return f"| {cells} |"


def format_optional(value: float | None, form: str = ".2f") -> str | None:
    """Format a number that may be missing. None stays None, which a table shows as a dash."""
    return None if value is None else format(value, form)


@cache
def _template() -> Template:
    """Load `page.html`, with the filters and the test that it uses."""
    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    environment.filters["cell"] = cell
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    environment.tests["table"] = lambda block: isinstance(block, Table)
    return environment.get_template("page.html")
