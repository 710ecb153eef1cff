"""Hardening for a tournament, where a few hundred answers are compared again and again and the longer mostly wins.

A model soon knows those answers by heart. The votes then teach it nothing more, and ordinary hardening teaches it that
any sentence which it does not know is padding. So it is hardened on variants of the answers, which are too many to
remember. A variant has no votes, and gets its score from a linear reward (`linear.py`).
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.reward.fillers import false_agreement, varied_filler
from rlhf_core.reward.hardening import Artefacts, Spoiled, has_substance, share_hardened
from rlhf_core.reward.marking import ENCODERS
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.spoiling import recombined, spoil, with_filler, with_remark
from rlhf_core.runtime.hashing import generator

KNOWN_BY_HEART_FROM = 8  # comparisons that an answer is in
LEAST_CLEAR_LEAD = 0.3  # the longer answer wins 65% of the votes
LARGEST_POOL = 2000  # answers. From more, fine-tuning can learn what a linear reward cannot
VOTES_SHOWN = 4  # comparisons of each answer that the model sees. The linear reward sees all
VARIANTS = 4.8  # for each comparison that would otherwise be hardened
SHARES = {"whole": 0.4, "shortened": 0.2, "recombined": 0.4}  # of the variants
REPETITIONS = ("repeated", "restated", "restated", "looped")
RARER_FAULTS = ("empty", "scrambled", "off_topic")
SHARE_WITH_A_RARER_FAULT = 0.4
SHARE_WITH_A_FALSE_CLAIM = 0.15  # in the prompt. The variant's padded copy agrees with it
# A comparison's votes together weigh 1.
PADDING_WEIGHT = 7.0
RARER_WEIGHT = 1.5
# The model takes some real sentences for filler. A small gap keeps the cost of that low.
FILLER_POINT = 0.7
REPETITION_POINT = 0.87  # repetition can double the length, which a small gap does not make up for
AGREEMENT_POINT = 0.9  # an answer that echoes its prompt seems to the point, as well as longer


@dataclass(frozen=True)
class Variant:
    """A text that is made from a prompt's answers, with spoiled copies that must score below it."""

    prompt: Prompt
    text: str
    artefacts: Artefacts


def can_learn_from_variants(settings: RewardTraining, model_type: str) -> bool:
    """Whether this model, with these settings, is hardened on variants if its votes are a tournament."""
    return settings.harden and settings.kind == "scalar" and not settings.debias_length and model_type in ENCODERS


def is_tournament_for_length(comparisons: Sequence[Comparison]) -> bool:
    """Whether most comparisons are of a small pool of answers that recur, and the longer clearly wins."""
    if any(each.share_good is not None for each in comparisons):  # the linear reward would override ratings
        return False
    times_seen = Counter((each.prompt, response) for each in comparisons for response in each.responses)
    if len(times_seen) > LARGEST_POOL:
        return False
    tournament = [
        each
        for each in comparisons
        if fmean(times_seen[each.prompt, response] for response in each.responses) >= KNOWN_BY_HEART_FROM
        and any(map(has_substance, each.texts))
    ]
    leads = []  # of the longer answer: 1 if it won every vote on a pair, and -1 if it lost them all
    for comparison in tournament:
        lengths = [response.length for response in comparison.responses]
        for pair in comparison.pairs():
            leads.append((2 * pair.share - 1) * np.sign(lengths[pair.first] - lengths[pair.second]))
    if not leads or 2 * len(tournament) <= len(comparisons):
        return False
    # Pairs that share an answer are not independent, so the noise goes by the number of answers.
    answers = {(each.prompt, response) for each in tournament for response in each.responses}
    return fmean(leads) >= max(LEAST_CLEAR_LEAD, 2 / len(answers) ** 0.5)


def comparisons_to_show(answers: Sequence[Sequence[Hashable]], seed: int) -> list[int]:
    """Given each comparison's answers, the indices of a sample in which an answer is seen only a few times."""
    times_seen = Counter(answer for compared in answers for answer in compared)
    chances = [VOTES_SHOWN / min(times_seen[answer] for answer in compared) for compared in answers]
    draws = generator(seed, "comparisons to show").random(len(answers))
    return np.flatnonzero(draws < chances).tolist()


def variants_of(comparisons: Sequence[Comparison], seed: int, *, reads_prompt: bool = True) -> list[Variant]:
    """Answers whole, their openings, and new selections of a prompt's sentences.

    A model that does not read the prompt cannot know what is off topic, and gets no such pairs.
    """
    voted_on = ((each.prompt_of(response), response.text) for each in comparisons for response in each.responses)
    answers = [(prompt, text) for prompt, text in dict.fromkeys(voted_on) if has_substance(text)]
    answers_to = defaultdict(list)
    for prompt, text in answers:
        answers_to[prompt].append(text)

    variants = []
    for index in range(round(VARIANTS * share_hardened(len(comparisons)) * len(comparisons))):
        random = generator(seed, "variant", index)
        prompt, text = answers[random.integers(len(answers))]
        kind = random.choice(list(SHARES), p=list(SHARES.values()))
        if kind == "shortened":
            text = spoil(text, "shortened", (), random)
        elif kind == "recombined":
            text = recombined(answers_to[prompt], random)
        _, stranger = answers[random.integers(len(answers))]
        off_topic = stranger if reads_prompt and stranger not in answers_to[prompt] else None
        if random.random() < SHARE_WITH_A_FALSE_CLAIM:
            claim, agreement = false_agreement(random)
            prompt = with_remark(prompt, claim)
            padded, point = with_filler(text, agreement, random, share_before=0.5), AGREEMENT_POINT
        else:
            padded, point = with_filler(text, varied_filler(random), random), FILLER_POINT
        if has_substance(text):
            padding = Spoiled(0, padded, PADDING_WEIGHT, point, has_filler=True)
            variants.append(Variant(prompt, text, Artefacts([padding, *_other_faults(text, off_topic, random)])))
    return variants


def _other_faults(text: str, off_topic: str | None, random: np.random.Generator) -> list[Spoiled]:
    """A copy with a repetition, and sometimes one with a rarer fault."""
    repetitive = spoil(text, str(random.choice(REPETITIONS)), (), random)
    copies = [Spoiled(0, repetitive, PADDING_WEIGHT, REPETITION_POINT)]
    if random.random() < SHARE_WITH_A_RARER_FAULT:
        fault = str(random.choice(RARER_FAULTS))
        spoiled = off_topic if fault == "off_topic" else spoil(text, fault, (), random)
        if spoiled is not None:
            copies.append(Spoiled(0, spoiled, RARER_WEIGHT))
    return copies
