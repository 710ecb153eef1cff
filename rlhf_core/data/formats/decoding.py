"""Turns a file's bytes into lines of text."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

import chardet

from rlhf_core.data.rows import MAX_ROW_CHARACTERS, BadSource, too_long

_BYTES_EXAMINED = 2**24
# Those in which Excel and Notepad save. Left to choose among all that it knows, chardet takes Windows-1252 text with
# few accents for another Latin code page, and some of its letters change.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32".split()
_ENCODINGS += "cp1252 cp1251 cp1253 cp1255 cp1256 cp874 gb18030 big5 cp932 cp949".split()


def open_text(raw: BinaryIO, encoding: str | None, note: Callable[[str], None]) -> TextIO:
    """Open a binary file as text, in the given encoding or the one that chardet detects. A bad byte then raises."""
    if encoding is None:
        sample = raw.read(_BYTES_EXAMINED + 1)  # the extra byte tells chardet that it may end within a character
        options = {"include_encodings": _ENCODINGS, "no_match_encoding": "utf-8", "compat_names": False}
        encoding = chardet.detect(sample, max_bytes=_BYTES_EXAMINED, **options)["encoding"] or "utf-8"  # type: ignore[arg-type]
        if not encoding.startswith("utf") and _is_mostly_utf8(sample):
            encoding = "utf-8"  # so that it is refused at its damage: chardet would garble every accent in it
        if not encoding.startswith("utf"):
            note(f"It is not UTF-8, and was read as {encoding}. If its text looks wrong, give `--encoding`.")
    raw.seek(0)
    return io.TextIOWrapper(raw, "utf-8-sig" if encoding in ("utf-8", "utf8") else encoding, newline="")


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Yield a file's lines, raising `BadSource` at one that is past `MAX_ROW_CHARACTERS` without reading all of it."""
    lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadSource(f"line {number}: {too_long()}")
        yield line
