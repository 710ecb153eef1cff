"""Turning comparisons into the examples that a reward model is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.errors import InputError
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.shortening import LONGER_REWARD, report_left_out
from rlhf_core.reward.hardening import ALL_HARDENED_UP_TO, TIE_WEIGHT, Artefacts, Hardener
from rlhf_core.reward.linear import linear_scores
from rlhf_core.reward.logistic import fit_logistic
from rlhf_core.reward.losses import Ranks, Target, pair_targets
from rlhf_core.reward.marking import marks_of
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.tournament import (
    Variant,
    can_learn_from_variants,
    comparisons_to_show,
    is_tournament_for_length,
    variants_of,
)
from rlhf_core.runtime.hashing import generator
from rlhf_core.runtime.reporter import Reporter

TIE = 0.5  # a target's `point`
MOST_EXTRA_PASSES = 4


@dataclass(frozen=True)
class Example:
    """One comparison or rating: each response encoded once, and all its votes."""

    sequences: list[Tokens]  # the responses, and then any texts that hardening has added
    targets: list[Target]
    rankings: list[Ranks]
    log_lengths: np.ndarray  # of each response
    offsets: np.ndarray | None = None  # added to the rewards in the loss alone
    head_weights: np.ndarray | None = None  # how much each head learns from this example
    artefacts: list[Target] = field(default_factory=list)  # hardening's pairs
    share_good: float | None = None  # of a rating, which has no `targets`
    linear_score: float | None = None  # what a tournament's variant is to score, in place of votes
    marks: list[np.ndarray] = field(default_factory=list)  # none, or each sequence's repeated and filler tokens


def prepare_examples(
    model: RewardModel,
    comparisons: Sequence[Comparison],
    settings: RewardTraining,
    seed: int,
    reporter: Reporter,
    unvoted: Sequence[tuple[Prompt, str]] = (),
) -> list[Example]:
    """Encode the comparisons, with all that the settings add to them. `unvoted` answers are only hardened."""
    comparisons = [_as_the_model_sees(model, comparison) for comparison in comparisons]
    # A pairwise model's "responses" each hold two answers, so padding one of them would mean nothing.
    hardens = settings.harden and settings.kind == "scalar"
    reads_prompt = model.scoring.format != "response"
    hardener = Hardener(comparisons, seed, reads_prompt=reads_prompt) if hardens else None
    model_type = model.classifier.model.config.model_type
    by_variants = can_learn_from_variants(settings, model_type) and is_tournament_for_length(comparisons)
    examples = encode_examples(model, comparisons, reporter, None if by_variants else hardener)
    if settings.margin and not any(target.strength for example in examples for target in example.targets):
        raise InputError(
            "`reward.margin` multiplies each vote's `strength`, and no vote has one. Add it, or remove the key."
        )
    if settings.debias_length:
        examples = without_length(examples, reporter)
    heads = model.scoring.heads
    if heads > 1:
        # Linear heads on one trunk would converge on the same votes, so each gets its own resample of them.
        draws = generator(seed, "heads").poisson(1.0, (len(examples), heads))
        examples = [replace(example, head_weights=draw) for example, draw in zip(examples, draws, strict=True)]
    if by_variants:
        reporter.say(
            "  The votes are a tournament: the answers recur, and the longer mostly wins. The model learns that "
            "liking, on variants of the answers. `reward.debias_length: true` leaves it out."
        )
        examples = [examples[index] for index in comparisons_to_show([each.sequences for each in examples], seed)]
        examples += _of_variants(model, comparisons, variants_of(comparisons, seed, reads_prompt=reads_prompt))
    elif hardener:
        examples += further_passes(examples, reporter)
    if hardener:
        examples += _hardened_alone(model, unvoted, hardener)
    return examples


def _as_the_model_sees(model: RewardModel, comparison: Comparison) -> Comparison:
    """The comparison without any reasoning that the model does not read, so that hardening spoils only answers."""
    responses = tuple(replace(response, text=model.visible(response.text)) for response in comparison.responses)
    return replace(comparison, responses=responses)


def encode_examples(
    model: RewardModel, comparisons: Sequence[Comparison], reporter: Reporter, hardener: Hardener | None = None
) -> list[Example]:
    """An example for each rating, and for each comparison that has two answers which the model reads as different."""
    examples = []
    identical_pairs = 0
    cut_texts = 0
    too_long = 0
    for index, comparison in enumerate(comparisons):
        cut_before = model.encoder.texts_cut
        sequences = [model.encode(comparison.prompt_of(response), response.text) for response in comparison.responses]
        cut_texts += model.encoder.texts_cut - cut_before
        if not model.can_read(*sequences):
            too_long += 1
            continue
        identical_pairs += sum(sequences[pair.first] == sequences[pair.second] for pair in comparison.pairs())
        targets = pair_targets(comparison, sequences)
        if not targets and comparison.share_good is None:
            continue
        rankings = [vote.ranks for vote in comparison.votes]
        log_lengths = np.log1p([response.length for response in comparison.responses])
        example = Example(sequences, targets, rankings, log_lengths, share_good=comparison.share_good)
        if hardener:
            prompts = [comparison.prompt_of(response) for response in comparison.responses]
            example = _with_artefacts(model, example, prompts, hardener.artefacts(index))
        examples.append(example)
    report_left_out(too_long, len(comparisons), "comparisons", model.context, LONGER_REWARD, reporter.say)
    counts = {"identical_pairs": identical_pairs, "comparisons": len(examples), "cut_texts": cut_texts}
    reporter.metrics({f"reward_model/{name}": count for name, count in counts.items()})
    if cut_texts:
        reporter.say(f"  `reward.max_length` cuts {cut_texts:,} text(s) to {model.scoring.max_length:,} tokens.")
    if identical_pairs:
        reporter.say(f"  Dropped {identical_pairs} pair(s) whose answers are identical as the model reads them.")
    if not examples:
        raise InputError(
            "No training comparison has two different answers. Add data, raise `reward.max_length` or, if they differ "
            "only in their reasoning, set `reward.sees_reasoning`."
        )
    if {example.share_good for example in examples} in ({0.0}, {1.0}):
        raise InputError("Every training rating is the same. A reward model needs both good and bad answers.")
    return examples


def _hardened_alone(model: RewardModel, answers: Sequence[tuple[Prompt, str]], hardener: Hardener) -> list[Example]:
    """For each answer, an example with no votes, in which it beats spoiled copies of itself."""
    examples = []
    for prompt, reply in answers:
        text = model.visible(reply)
        example = Example([model.encode(prompt, text)], targets=[], rankings=[], log_lengths=np.log1p([len(text)]))
        if model.can_read(*example.sequences):
            examples.append(_with_artefacts(model, example, [prompt], hardener.artefacts_of_answer(text)))
    return [example for example in examples if example.artefacts]


def _of_variants(model: RewardModel, comparisons: Sequence[Comparison], variants: Sequence[Variant]) -> list[Example]:
    """For each variant, an example with no votes, in which it gets its linear score and beats spoiled copies."""
    readable = [
        each
        for each in comparisons
        if model.can_read(*(model.encode(each.prompt_of(response), response.text) for response in each.responses))
    ]
    variants = [each for each in variants if model.can_read(model.encode(each.prompt, each.text))]
    scores = linear_scores(model, readable, [(each.prompt, each.text) for each in variants])
    examples = []
    for variant, score in zip(variants, scores.tolist(), strict=True):
        sequence = model.encode(variant.prompt, variant.text)
        example = Example([sequence], [], [], np.log1p([len(variant.text)]), linear_score=score)
        examples.append(_with_artefacts(model, example, [variant.prompt], variant.artefacts, marked=True))
    return examples


def further_passes(examples: Sequence[Example], reporter: Reporter) -> list[Example]:
    """Further examples of just the votes that name a winner, where hardening's pairs would drown them.

    Those pairs are easier to learn than taste, so one pass over few votes teaches little else. A set that is small
    enough to be hardened whole gets one further pass. Ties say little too: with a winner in 1 vote of n, it gets n - 2.
    """
    decided_weight = sum(target.weight for example in examples for target in example.targets if target.point != TIE)
    ratings = [example for example in examples if example.share_good is not None]
    decided_weight += len(ratings)
    if not decided_weight:
        return []
    share = decided_weight / len(examples)
    passes = min(MOST_EXTRA_PASSES, int(1 / share) - 2)
    if passes >= 1:
        reporter.say(f"  Only {share:.0%} of the votes name a winner, so those get {passes} further pass(es).")
    elif len(examples) <= ALL_HARDENED_UP_TO:
        passes = 1
    else:
        return []
    repeats = [replace(rating, sequences=rating.sequences[:1], artefacts=[]) for rating in ratings]
    for example in examples:
        decided = [target for target in example.targets if target.point != TIE]
        if decided:
            total = sum(target.weight for target in decided)
            targets = [replace(target, weight=target.weight / total) for target in decided]
            responses = example.sequences[: len(example.log_lengths)]
            repeats.append(replace(example, sequences=responses, targets=targets, artefacts=[]))
    return repeats * passes


def without_length(examples: Sequence[Example], reporter: Reporter) -> list[Example]:
    """Give each response the reward that its length alone predicts, so that the model learns only the rest.

    That model of length joins the loss, and is then thrown away (a product of experts; Clark et al. 2019).
    """
    rows = []
    for example in examples:
        if example.share_good is not None:
            rows.append((example.log_lengths[0], 1.0, example.share_good, 1.0))
        for target in example.targets:
            lead = example.log_lengths[target.first] - example.log_lengths[target.second]
            rows.append((lead, 0.0, target.point, target.weight))
    leads, is_rating, points, weights = np.array(rows).T
    typical_log_length = leads[is_rating == 1].mean() if is_rating.any() else 0.0
    leads = leads - is_rating * typical_log_length
    # A rating is not a gap between two answers, so it needs an intercept as well.
    features = np.stack([leads, is_rating], 1) if is_rating.any() else leads[:, None]
    slope = fit_logistic(features, points, weights, ridge=1.0)[0]
    reporter.metrics({"reward_model/length_slope": slope})
    reporter.say(f"  Length alone: twice the characters is worth {slope * np.log(2):+.2f} log-odds. That is left out.")
    return [replace(example, offsets=slope * (example.log_lengths - typical_log_length)) for example in examples]


def _with_artefacts(
    model: RewardModel, example: Example, prompts: Sequence[Prompt], artefacts: Artefacts, *, marked: bool = False
) -> Example:
    """Add hardening's texts and pairs, given each response's prompt. If `marked`, also mark the faulty tokens.

    A text that reads the same as one of the responses is left to the votes.
    """
    sequences = list(example.sequences)
    targets = []
    without_filler = {}
    cut_before = model.encoder.texts_cut
    for spoiled in artefacts.spoiled:
        sequence = model.encode(prompts[spoiled.original], spoiled.text)
        if sequence not in sequences and model.can_read(sequence):
            targets.append(Target(spoiled.original, len(sequences), spoiled.point, strength=0.0, weight=spoiled.weight))
            sequences.append(sequence)
            if spoiled.has_filler:
                without_filler[sequence] = sequences[spoiled.original]
    tied = [model.encode(prompts[0], text) for text in artefacts.tie or ()]
    if tied and model.can_read(*tied) and not any(sequence in example.sequences for sequence in tied):
        targets.append(Target(len(sequences), len(sequences) + 1, point=TIE, strength=0.0, weight=TIE_WEIGHT))
        sequences += tied
    marks = []
    # A filler is found as the difference between two texts, which a cut would add to.
    if marked and targets and model.encoder.texts_cut == cut_before:
        unanswered = model.encode(prompts[0], "")
        marks = [marks_of(sequence, unanswered, without_filler.get(sequence)) for sequence in sequences]
    return replace(example, sequences=sequences, artefacts=targets, marks=marks)
