"""`NAME/KIND:VERSION` and `NAME/KIND@ALIAS`."""

import re
from dataclasses import dataclass
from typing import Self

from rlhf_core.errors import InputError

KINDS = ("prompts", "demonstrations", "preferences", "reward", "policy")
SWEEP = "sweep"
# A recipe's by-products are stored under `NAME+PART`, which no recipe can be called.
_PATTERN = re.compile(rf"([A-Za-z0-9][\w.+-]*)/({'|'.join(KINDS)})(?::(\d{{1,9}})|@([\w-]+))", re.ASCII)


@dataclass(frozen=True)
class Reference:
    name: str
    kind: str
    number: int | None = None
    alias: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _PATTERN.fullmatch(text)):
            raise InputError(
                f"'{text}' is not a reference. Write NAME/KIND:VERSION or NAME/KIND@ALIAS, such as "
                f"demo/policy@champion. The kinds are {', '.join(KINDS)}."
            )
        return cls(match[1], match[2], int(match[3]) if match[3] else None, match[4])

    def __str__(self) -> str:
        return f"{self.name}/{self.kind}" + (f"@{self.alias}" if self.alias else f":{self.number}")


def is_reference(text: str) -> bool:
    return _PATTERN.fullmatch(text) is not None
