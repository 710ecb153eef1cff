"""The ways in which a cell says that an answer is good or bad."""

import re
from typing import Any

from rlhf_core.data.rows import column_key

_GOOD = re.compile(
    r"1|true|t|yes|y|(thumbs?_?)?up(vote[d]?)?|good|liked?|positive|pos|helpful|accept(ed)?|approved?|correct|"
    r"desirable|pass(ed)?|[+👍✅✔✓❤😀😊🙂]"
)
_BAD = re.compile(
    r"0|false|f|no|n|(thumbs?_?)?down(vote[d]?)?|bad|disliked?|negative|neg|(un|not_)helpful|reject(ed)?|incorrect|"
    r"wrong|undesirable|fail(ed)?|[👎❌✘✗😞🙁☹]"
)
_EMOJI_MODIFIERS = re.compile("[\ufe0f\U0001f3fb-\U0001f3ff]")  # the colourful form, and skin tones


def parse_thumb(value: Any) -> bool | None:
    """Return whether a cell says that an answer is good. None if it says neither good nor bad."""
    text = _EMOJI_MODIFIERS.sub("", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?<=\d)[.,]0+$", "", text)  # spreadsheets write 1 as 1.0
    if text in ("-1", ":-1:"):
        return False
    if _GOOD.fullmatch(column_key(text)):
        return True
    return False if _BAD.fullmatch(column_key(text)) else None
