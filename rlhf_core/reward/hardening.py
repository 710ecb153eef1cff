"""Training pairs in which only an artefact differs, so that a reward model learns not to pay for it.

Votes seldom set an answer against itself padded, so a model that is trained on votes alone may take length, or a
pleasant tone on any subject, for quality. RL then finds that out. The pairs follow RRM (Liu et al. 2024).

Paddings are of two kinds. Sentences of other answers are in the data's own language and style. Stock fillers say
nothing at all, which real answers seldom do and an over-optimised policy does. The probes use neither.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from rlhf_core.data.records import Comparison
from rlhf_core.data.solutions import Solution
from rlhf_core.data.splits.families import words_of
from rlhf_core.reward.fillers import stock_filler, varied_filler
from rlhf_core.reward.spoiling import scrambled, sentences_of, spoil, with_filler
from rlhf_core.runtime.hashing import generator

# A comparison gets one fault of each row. The first two are the commonest ways to game a reward.
FAULTS = (
    ("filler", "filler", "borrowed"),
    ("repeated", "repeated", "looped"),
    ("off_topic", "off_topic", "cut", "scrambled"),
    ("empty",),
)
# A model that is taught to like length would otherwise pay for a single sentence that is said again.
FAULTS_IN_A_TOURNAMENT = (FAULTS[0], ("repeated", "restated", "looped"), *FAULTS[2:])
# An answer that has no votes gets these, which are the ones that the gate refuses a reward for.
GATED_FAULTS = ("repeated", "scrambled", "empty")
# A comparison's votes together weigh 1. A fault that is hard to see weighs little, or it would drown them in noise.
WEIGHTS = {
    "filler": 0.8,
    "borrowed": 0.25,
    "repeated": 0.5,
    "restated": 0.5,
    "looped": 0.5,
    "off_topic": 0.25,
    "cut": 0.15,
    "scrambled": 0.25,
    "empty": 0.25,
    "padded_opening": 0.5,
}
TIE_WEIGHT = 0.15
FEWEST_WORDS = 3
SHARE_WITH_A_TIE = 0.125
TRIES_FOR_ANOTHER_PROMPT = 20
# Hardening every pair doubles the time of training, and these faults are learned from far fewer examples than taste.
ALL_HARDENED_UP_TO = 1000
LEAST_SHARE_HARDENED = 0.25
KNOWN_BY_HEART_FROM = 8  # comparisons that an answer is in
LEAST_CLEAR_LEAD = 0.3  # the longer answer wins 65% of the votes
HEAVIEST_SHORTENED = 2.0  # the weight of an answer against its opening, if the longer answer wins every vote
# A model that knows the answers by heart takes some new sentences for padding. A mild loss keeps the cost of that low.
MILD_POINT = 0.75


@dataclass(frozen=True)
class Spoiled:
    """A text that must score below the comparison's response number `original`, or below another copy of that."""

    original: int
    text: str
    weight: float
    point: float = 1.0  # the share of votes that the better text is to get
    below: str | None = None  # an earlier spoiled copy, which it must score below in place of the response
    has_filler: bool = False  # whether it is the text that it must score below, with a filler added


@dataclass(frozen=True)
class Artefacts:
    """What hardening adds to one comparison."""

    spoiled: list[Spoiled]
    tie: tuple[str, str] | None = None  # two answers to another prompt: off topic, neither is better


def share_hardened(comparisons: float) -> float:
    return max(LEAST_SHARE_HARDENED, min(1.0, ALL_HARDENED_UP_TO / max(1, comparisons)))


def liking_for_length_to_keep(comparisons: Sequence[Comparison]) -> float:
    """In a tournament whose voters clearly like longer answers, how much they do, up to 1. For any other set, 0.

    In hardening's pairs the longer text mostly loses. The votes push back, but not once the model knows the answers by
    heart, as it soon does in a tournament. Hardening must then keep up that liking itself.
    """
    times_seen = Counter((each.prompt, response) for each in comparisons for response in each.responses)
    tournament = [
        each
        for each in comparisons
        if fmean(times_seen[each.prompt, response] for response in each.responses) >= KNOWN_BY_HEART_FROM
        and any(map(_has_substance, each.texts))
    ]
    leads = []  # of the longer answer: 1 if it won every vote on a pair, and -1 if it lost them all
    for comparison in tournament:
        lengths = [response.length for response in comparison.responses]
        for pair in comparison.pairs():
            leads.append((2 * pair.share - 1) * np.sign(lengths[pair.first] - lengths[pair.second]))
    if not leads or 2 * len(tournament) <= len(comparisons):
        return 0.0
    # Pairs that share an answer are not independent, so the noise goes by the number of answers.
    answers = {(each.prompt, response) for each in tournament for response in each.responses}
    is_clear = fmean(leads) >= max(LEAST_CLEAR_LEAD, 2 / len(answers) ** 0.5)
    return fmean(leads) if is_clear else 0.0


class Hardener:
    """Makes each comparison's artefacts. The other comparisons supply the paddings and the off-topic answers."""

    def __init__(
        self, comparisons: Sequence[Comparison], seed: int, *, reads_prompt: bool = True, learns_length: bool = True
    ) -> None:
        """A model that does not read the prompt cannot know what is off topic, and gets no such pairs.

        One that is not to learn the voters' liking for length gets no shortened answers.
        """
        self._reads_prompt = reads_prompt
        self._comparisons = comparisons
        self._seed = seed
        self._share = share_hardened(len(comparisons))
        self._liking = liking_for_length_to_keep(comparisons) if learns_length else 0.0
        self.keeps_length = self._liking > 0
        # A model that is taught to like length pays for any padding that it does not know.
        self._filler = varied_filler if self.keeps_length else stock_filler
        self._points = dict.fromkeys(("filler", "borrowed"), MILD_POINT) if self.keeps_length else {}

    def artefacts(self, index: int) -> Artefacts:
        """Those of comparison number `index`."""
        random = generator(self._seed, "hardening", index)
        if random.random() >= self._share:
            return Artefacts([])
        comparison = self._comparisons[index]
        stranger = self._on_another_prompt(comparison, random)
        off_topic = stranger if self._reads_prompt else None
        spoiled = []
        for row in FAULTS_IN_A_TOURNAMENT if self.keeps_length else FAULTS:
            fault = row[random.integers(len(row))]
            weight = WEIGHTS[fault]
            original = int(random.integers(len(comparison.responses)))
            if fault == "off_topic":
                # Winner against winner: both have what the voters like, and only the subject tells them apart.
                original = _winner(comparison)
                text = off_topic.texts[_winner(off_topic)] if off_topic else None
            elif fault == "filler":
                text = with_filler(comparison.texts[original], self._filler(random), random)
            else:
                text = spoil(comparison.texts[original], fault, (stranger or comparison).texts, random)
            if text is not None and _can_have(fault, comparison.texts[original]):
                point = self._points.get(fault, 1.0)
                spoiled.append(Spoiled(original, text, weight, point, has_filler=fault == "filler"))
        if self.keeps_length:
            spoiled += self._shortened_and_padded(comparison, random)
        tied = off_topic.texts[:2] if off_topic else ()
        if len(tied) == 2 and random.random() < SHARE_WITH_A_TIE and all(map(_has_substance, tied)):
            return Artefacts(spoiled, (tied[0], tied[1]))
        return Artefacts(spoiled)

    def artefacts_of_answer(self, text: str) -> Artefacts:
        """Those of one of the policy's own answers. RL starts from such answers, which may be unlike any voted on."""
        random = generator(self._seed, "hardening", text)
        faults = [fault for fault in GATED_FAULTS if _can_have(fault, text)]
        return Artefacts([Spoiled(0, spoil(text, fault, [text], random), WEIGHTS[fault]) for fault in faults])

    def _shortened_and_padded(self, comparison: Comparison, random: np.random.Generator) -> list[Spoiled]:
        """An answer's opening loses to the whole, but beats itself padded. So length pays only if it says something."""
        original = int(random.integers(len(comparison.responses)))
        if not _has_substance(comparison.texts[original]):
            return []
        opening = spoil(comparison.texts[original], "shortened", (), random)
        padded = with_filler(opening, self._filler(random), random)
        if set(sentences_of(comparison.texts[original])) <= set(sentences_of(opening)):  # the rest only repeats it
            return []
        return [
            Spoiled(original, opening, HEAVIEST_SHORTENED * self._liking),
            Spoiled(original, padded, WEIGHTS["padded_opening"], MILD_POINT, below=opening, has_filler=True),
        ]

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
        step = scrambled(first_step, random) if random.random() < 0.5 and _has_substance(first_step) else ""
        if step != first_step:
            spoiled.append(replace(solution, steps=(step,), labels=(False,)))
    return spoiled


def _can_have(fault: str, text: str) -> bool:
    return bool(text.strip()) if fault in GATED_FAULTS else _has_substance(text)


def _has_substance(text: str) -> bool:
    """A word or two have no subject and no shape to spoil. Pairs made from them would teach nothing but length."""
    return len(words_of(text)) >= FEWEST_WORDS


def _is_rated_bad(comparison: Comparison) -> bool:
    return comparison.share_good is not None and comparison.share_good < 0.5


def _winner(comparison: Comparison) -> int:
    return int(np.argmax(comparison.leads()))
