"""Turns a file's bytes into lines of text."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

import chardet

from rlhf_core.data.rows import MAX_ROW_CHARACTERS, BadSource, too_long

_BYTES_EXAMINED = 2**24
# The encodings in which a file is read without being told. Left to choose among all that it knows, chardet takes
# Windows-1252 text with few accents for another Latin code page, and some of its letters change.
_READ_UNASKED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# These are recognised so that they are not taken for Windows-1252. A guess among them is only offered to the user.
_ONLY_SUGGESTED = ("cp1251", "gb18030", "big5", "cp932", "cp949")


def open_text(raw: BinaryIO, encoding: str | None, note: Callable[[str], None]) -> TextIO:
    """Open a binary file as text, in the given encoding or else the one that chardet detects.

    Bytes that do not decode become lone surrogates, so that they spoil their own row and no other.
    """
    encoding = encoding or _detect_encoding(raw, note)
    raw.seek(0)
    if codecs.lookup(encoding).name in ("ascii", "utf-8"):
        encoding = "utf-8-sig"  # reads both, with or without a byte order mark
    return io.TextIOWrapper(raw, encoding, "surrogateescape", newline="")


def _detect_encoding(raw: BinaryIO, note: Callable[[str], None]) -> str:
    """Return the encoding that chardet detects, or raise `BadSource` if it is not one that is read unasked."""
    sample = raw.read(_BYTES_EXAMINED + 1)  # the extra byte tells chardet that its sample may end within a character
    encoding = chardet.detect(
        sample,
        max_bytes=_BYTES_EXAMINED,
        include_encodings=_READ_UNASKED + _ONLY_SUGGESTED,
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    is_wide = encoding is not None and encoding.startswith(("utf-16", "utf-32"))
    if encoding is None or (not is_wide and _is_damaged_utf8(sample)):
        return "utf-8"
    if encoding in _ONLY_SUGGESTED:
        raise BadSource(
            f"it is not UTF-8. Name its encoding, perhaps `--encoding {encoding}` "
            "(in a recipe, the source's `encoding`), or save it as UTF-8."
        )
    # chardet also says Windows-1252 of ASCII that holds a control character, which needs no warning.
    if encoding == "cp1252" and not sample.isascii():
        note("It is not UTF-8, and was read as Windows-1252. If its accents look wrong, give `--encoding`.")
    return encoding


def _is_damaged_utf8(sample: bytes) -> bool:
    """Return whether some bytes are not UTF-8, but at least as many characters beyond ASCII are.

    chardet rules UTF-8 out at the first such byte, which would garble every accent in the file's other rows.
    """
    whole = sample.decode("utf-8", "ignore")
    damaged_bytes = len(sample) - len(whole.encode())
    beyond_ascii = len(whole) - len(whole.encode("ascii", "ignore"))
    return 0 < damaged_bytes <= beyond_ascii


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Yield a file's lines, raising `BadSource` at one that is past `MAX_ROW_CHARACTERS` without reading all of it."""
    lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadSource(f"line {number}: {too_long()}")
        yield line
