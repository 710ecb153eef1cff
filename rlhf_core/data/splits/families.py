"""Groups prompts into families: those that are too alike to be on different sides of a split."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from rlhf_core.data.records import SESSION_COLUMN, Prompt, PromptRow, as_messages
from rlhf_core.data.splits.near_duplicates import MOST_ALIKE, fewest_in_a_template, near_duplicates
from rlhf_core.data.tools import TOOLS_ROLE
from rlhf_core.errors import InputError

Turns = tuple[str, ...]
WORDS_IN_A_GREETING = 4
# Scripts that put no space between words: Thai and Lao, Tibetan, Myanmar, Khmer, kana, and Han with its extensions.
_UNSPACED = "\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
# Combining marks, which `\w` leaves out although they are part of a word, as the vowels of Indic scripts are.
_MARKS = "".join(chr(code) for code in range(0x300, 0xE00) if unicodedata.category(chr(code)).startswith("M"))
_PUNCTUATION = ".,!?;:'\"\u2018\u2019\u201c\u201d\u00bf\u00a1\u3001\u3002\u300c\u300d\u060c\u061f\u0964"
# A word is one character of an unspaced script, a run of other letters and digits, or one symbol such as `+`.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]+|[{_MARKS}])+|[^\w\s{_PUNCTUATION}]")


def words_of(text: str) -> list[str]:
    """Return a text's words, without case or punctuation. In a script without spaces, each character is a word."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def normalised_turns(prompt: Prompt) -> Turns:
    """Return each turn as its words between single spaces. The system message and tools are left out."""
    turns = [message for message in as_messages(prompt) if message.role not in ("system", TOOLS_ROLE)]
    return tuple(" ".join(words_of(message.content)) for message in turns)


def find_families(rows: Sequence[PromptRow], similarity: float = 0.8, by: str | None = None) -> list[list[int]]:
    """Return the families of the rows, each as a sorted list of indices.

    Two rows are in one family if their prompts are equal or overlap by at least `similarity`, if one conversation
    starts with the other, or if they have the same value in the column `by` or are of one logged session; and so are
    rows that such links join.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    families = DisjointSet(range(len(rows)))
    for one, other in _alike_prompts(rows, similarity):
        families.merge(one, other)
    if by is not None:
        for one, other in _equal_in_column(rows, by):
            families.merge(one, other)
    first_of_session: dict[str, int] = {}
    for index, row in enumerate(rows):
        if session := row.extra.get(SESSION_COLUMN):
            families.merge(index, first_of_session.setdefault(str(session), index))
    return sorted(sorted(family) for family in families.subsets())


def _alike_prompts(rows: Sequence[PromptRow], similarity: float) -> Iterator[tuple[int, int]]:
    """Yield indices of two rows whose prompts are equal, are turns of one conversation, or are near-duplicates."""
    first_index: dict[Turns, int] = {}  # of each distinct prompt
    for index, turns in enumerate(_turns_that_tell_apart(rows)):
        yield index, first_index.setdefault(turns, index)
    for opening, conversation in _continuations(first_index):
        yield first_index[opening], first_index[conversation]
    if similarity < 1:
        indices = list(first_index.values())
        texts = [" ".join(turns).split() for turns in first_index]
        for one, other in near_duplicates(texts, similarity):
            yield indices[one], indices[other]


def _turns_that_tell_apart(rows: Sequence[PromptRow]) -> list[Turns]:
    """Return each prompt's turns, with the system message only where that holds the subject.

    It does where many rows ask the same, each under a system message that few others have, such as a document.
    """
    turns_by_row = [normalised_turns(row.prompt) for row in rows]
    systems = [" ".join(turn.content for turn in as_messages(row.prompt) if turn.role == "system") for row in rows]
    distinct = set(zip(systems, turns_by_row, strict=True))
    uses = Counter(system for system, _ in distinct)
    own_systems = Counter(turns for system, turns in distinct if system and uses[system] <= MOST_ALIKE)
    fewest = fewest_in_a_template(len(distinct))
    return [
        (" ".join(words_of(system)), *turns) if own_systems[turns] >= fewest else turns
        for system, turns in zip(systems, turns_by_row, strict=True)
    ]


def _continuations(prompts: Collection[Turns]) -> Iterator[tuple[Turns, Turns]]:
    """Yield each prompt with each conversation that starts with it, unless it is an opening that leads anywhere."""
    continued: dict[Turns, list[Turns]] = {}
    for turns in prompts:
        for length in range(1, len(turns)):
            if turns[:length] in prompts:
                continued.setdefault(turns[:length], []).append(turns)
    for opening, conversations in continued.items():
        endings = sum(turns not in continued for turns in conversations)
        is_greeting = len(" ".join(opening[::2]).split()) <= WORDS_IN_A_GREETING
        if endings <= (2 if is_greeting else MOST_ALIKE):
            yield from ((opening, turns) for turns in conversations)


def _equal_in_column(rows: Sequence[PromptRow], column: str) -> Iterator[tuple[int, int]]:
    """Yield the index of each row that has the column, with that of the first row that has the same value there."""
    if not any(column in row.extra for row in rows):
        raise InputError(f"`split.by` names the column '{column}', which no row has.")
    first_index: dict[str, int] = {}
    for index, row in enumerate(rows):
        if column in row.extra:
            value = json.dumps(row.extra[column])  # a list or an object cannot be a key as it is
            yield index, first_index.setdefault(value, index)


def family_of_each(rows: Sequence[PromptRow]) -> list[int]:
    """Return, for each row, the number of its family."""
    numbers = [0] * len(rows)
    for number, family in enumerate(find_families(rows)):
        for index in family:
            numbers[index] = number
    return numbers
