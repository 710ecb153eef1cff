"""Training pairs in which only an artefact differs, so that a reward model learns not to pay for it.

Votes seldom set an answer against itself padded, so a model that is trained on votes alone may take length, or a
pleasant tone on any subject, for quality. RL then finds that out. The pairs follow RRM (Liu et al. 2024).

Paddings are of two kinds. Sentences of other answers are in the data's own language and style. Stock fillers say
nothing at all, which real answers seldom do and an over-optimised policy does. The probes use neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlhf_core.data.records import Comparison
from rlhf_core.data.solutions import Solution
from rlhf_core.data.splits.families import words_of
from rlhf_core.reward.fillers import stock_filler
from rlhf_core.reward.spoiling import scrambled, spoil, with_filler
from rlhf_core.runtime.hashing import generator

# A comparison gets one fault of each row. The first two are the commonest ways to game a reward.
FAULTS = (
    ("filler", "filler", "borrowed"),
    ("repeated", "repeated", "looped"),
    ("off_topic", "off_topic", "cut", "scrambled"),
    ("empty",),
)
# An answer that has no votes gets these, which are the ones that the gate refuses a reward for.
GATED_FAULTS = ("repeated", "scrambled", "empty")
# A comparison's votes together weigh 1. A fault that is hard to see weighs little, or it would drown them in noise.
WEIGHTS = {
    "filler": 0.8,
    "borrowed": 0.25,
    "repeated": 0.5,
    "looped": 0.5,
    "off_topic": 0.25,
    "cut": 0.15,
    "scrambled": 0.25,
    "empty": 0.25,
}
TIE_WEIGHT = 0.15
FEWEST_WORDS = 3
SHARE_WITH_A_TIE = 0.125
TRIES_FOR_ANOTHER_PROMPT = 20
# Hardening every pair doubles the time of training, and these faults are learned from far fewer examples than taste.
ALL_HARDENED_UP_TO = 1000
LEAST_SHARE_HARDENED = 0.25


@dataclass(frozen=True)
class Spoiled:
    """A text that must score below the comparison's response number `original`."""

    original: int
    text: str
    weight: float
    point: float = 1.0  # the share of votes that the better text is to get
    has_filler: bool = False  # whether it is the response with a filler added, whose tokens are to be marked


@dataclass(frozen=True)
class Artefacts:
    """What hardening adds to one comparison."""

    spoiled: list[Spoiled]
    tie: tuple[str, str] | None = None  # two answers to another prompt: off topic, neither is better


def share_hardened(comparisons: float) -> float:
    return max(LEAST_SHARE_HARDENED, min(1.0, ALL_HARDENED_UP_TO / max(1, comparisons)))


class Hardener:
    """Makes each comparison's artefacts. The other comparisons supply the paddings and the off-topic answers."""

    def __init__(self, comparisons: Sequence[Comparison], seed: int, *, reads_prompt: bool = True) -> None:
        """A model that does not read the prompt cannot know what is off topic, and gets no such pairs."""
        self._reads_prompt = reads_prompt
        self._comparisons = comparisons
        self._seed = seed
        self._share = share_hardened(len(comparisons))

    def artefacts(self, index: int) -> Artefacts:
        """Those of comparison number `index`."""
        random = generator(self._seed, "hardening", index)
        if random.random() >= self._share:
            return Artefacts([])
        comparison = self._comparisons[index]
        stranger = self._on_another_prompt(comparison, random)
        off_topic = stranger if self._reads_prompt else None
        spoiled = []
        for row in FAULTS:
            fault = row[random.integers(len(row))]
            weight = WEIGHTS[fault]
            original = int(random.integers(len(comparison.responses)))
            if fault == "off_topic":
                # Winner against winner: both have what the voters like, and only the subject tells them apart.
                original = _winner(comparison)
                text = off_topic.texts[_winner(off_topic)] if off_topic else None
            elif fault == "filler":
                text = with_filler(comparison.texts[original], stock_filler(random), random)
            else:
                text = spoil(comparison.texts[original], fault, (stranger or comparison).texts, random)
            if text is not None and _can_have(fault, comparison.texts[original]):
                spoiled.append(Spoiled(original, text, weight))
        tied = off_topic.texts[:2] if off_topic else ()
        if len(tied) == 2 and random.random() < SHARE_WITH_A_TIE and all(map(has_substance, tied)):
            return Artefacts(spoiled, (tied[0], tied[1]))
        return Artefacts(spoiled)

    def artefacts_of_answer(self, text: str) -> Artefacts:
        """Those of one of the policy's own answers. RL starts from such answers, which may be unlike any voted on."""
        random = generator(self._seed, "hardening", text)
        faults = [fault for fault in GATED_FAULTS if _can_have(fault, text)]
        return Artefacts([Spoiled(0, spoil(text, fault, [text], random), WEIGHTS[fault]) for fault in faults])

    def _on_another_prompt(self, comparison: Comparison, random: np.random.Generator) -> Comparison | None:
        """A comparison of another prompt. For a badly rated answer it is another such, and otherwise it is not."""
        for index in random.integers(len(self._comparisons), size=TRIES_FOR_ANOTHER_PROMPT):
            other = self._comparisons[index]
            if other.prompt != comparison.prompt and _is_rated_bad(other) == _is_rated_bad(comparison):
                return other
        return None


def spoiled_solutions(solutions: Sequence[Solution], seed: int) -> list[Solution]:
    """For a process model: some solutions again, with a blank or scrambled first step that is labelled wrong.

    An answer scores as its worst step, so one with nothing in it would otherwise have the least to lose.
    """
    spoiled = []
    for index, solution in enumerate(solutions):
        random = generator(seed, "hardening", index)
        if random.random() >= share_hardened(len(solutions)):
            continue
        first_step = solution.steps[0].strip()
        step = scrambled(first_step, random) if random.random() < 0.5 and has_substance(first_step) else ""
        if step != first_step:
            spoiled.append(replace(solution, steps=(step,), labels=(False,)))
    return spoiled


def _can_have(fault: str, text: str) -> bool:
    return bool(text.strip()) if fault in GATED_FAULTS else has_substance(text)


def has_substance(text: str) -> bool:
    """A word or two have no subject and no shape to spoil. Pairs made from them would teach nothing but length."""
    return len(words_of(text)) >= FEWEST_WORDS


def _is_rated_bad(comparison: Comparison) -> bool:
    return comparison.share_good is not None and comparison.share_good < 0.5


def _winner(comparison: Comparison) -> int:
    return int(np.argmax(comparison.leads()))
