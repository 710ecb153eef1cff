"""From bytes to lines of text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

from rlhf_core.data.rows import MAX_ROW_CHARACTERS, BadSource, too_long

_BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_text(raw: BinaryIO, encoding: str | None, note: Callable[[str], None]) -> TextIO:
    """Bytes that do not decode become lone surrogates, which spoil their own row and no other."""
    encoding = encoding or _find_encoding(raw, note)
    raw.seek(0)
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(raw, encoding, "surrogateescape", newline="")


def _find_encoding(raw: BinaryIO, note: Callable[[str], None]) -> str:
    block = raw.read(_BLOCK)
    for mark, name in _MARKS.items():
        if block.startswith(mark):
            return name
    if block[:64].count(0) >= 8:
        return "utf-16-be" if block[0] == 0 else "utf-16-le"
    while block and block.isascii():
        if len(block) == _BLOCK and b"\n" not in block and b"\r" not in block:
            break  # perhaps a row past the limit, which must be refused without reading all of it
        block = raw.read(_BLOCK)
    block += raw.read(_BLOCK)
    text = block.decode("utf-8", "surrogateescape")
    broken, whole = len(re.findall("[\udc80-\udcff]", text)), len(re.findall("[^\x00-\x7f\udc80-\udcff]", text))
    if whole >= broken:
        return "utf-8"
    # In Western text, accents and quotes stand alone among ASCII letters. Other scripts come in runs.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
    if sum(run for run in runs if run > 2) < 0.2 * sum(runs):
        note("It is not UTF-8, and was read as Windows-1252. If its accents look wrong, give `--encoding`.")
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(block).best()
    raise BadSource(
        f"it is not UTF-8. Name its encoding, perhaps `--encoding {guess.encoding if guess else 'cp1251'}` "
        "(in a recipe, the source's `encoding`), or save it as UTF-8."
    )


def bounded_lines(text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadSource(f"line {number}: {too_long()}")
        yield line
