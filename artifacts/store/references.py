"""References, the names of stored versions: `NAME/KIND:VERSION` or `NAME/KIND@ALIAS`."""

import re
from dataclasses import dataclass
from typing import Self

from rlhf_core.errors import InputError

KINDS = ("traces", "prompts", "demonstrations", "preferences", "reward", "policy")
SWEEP = "sweep"  # what sweeps make is stored under `NAME+sweep`
# A recipe's by-products are stored under `NAME+PART`, which no recipe can be called.
_PATTERN = re.compile(
    r"(?P<name>[A-Za-z0-9][\w.+-]*)"
    rf"/(?P<kind>{'|'.join(KINDS)})"
    r"(?::(?P<number>\d{1,9})|@(?P<alias>[\w-]+))",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    """The parts of a reference such as `demo/policy:2` or `demo/policy@champion`. It has a number or an alias."""

    name: str
    kind: str
    number: int | None = None
    alias: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split a reference into its parts, or raise `InputError` if the text is not one."""
        match = _PATTERN.fullmatch(text)
        if not match:
            raise InputError(
                f"'{text}' is not a reference. Write NAME/KIND:VERSION or NAME/KIND@ALIAS, such as "
                f"demo/policy@champion. The kinds are {', '.join(KINDS)}."
            )
        number = int(match["number"]) if match["number"] else None
        return cls(match["name"], match["kind"], number, match["alias"])

    def __str__(self) -> str:
        if self.alias:
            return f"{self.name}/{self.kind}@{self.alias}"
        return f"{self.name}/{self.kind}:{self.number}"


def is_reference(text: str) -> bool:
    """Return whether the text has the form of a reference. The version need not exist."""
    return _PATTERN.fullmatch(text) is not None
