"""Teaching an encoder which tokens of a text are filler, and which are repeated.

A hardening pair says only that one whole text is worse. From few different answers, a model then learns rough signs
of the fault, such as a long text or a word that recurs, and misses it in a new wording. A label on every token shows
it the fault itself. The labels are read from a middle layer along fixed directions, so the model gains no weights.

Shapes: T tokens of one sequence, d hidden size.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlhf_core.kernels.packing import Tokens
from rlhf_core.runtime.hashing import generator

# Model types whose blocks give a state for each token, which sees the text on both sides of it.
ENCODERS = frozenset(
    {"albert", "bert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "roberta", "xlm-roberta"}
)
REPEATED, FILLER = 0, 1  # the columns of the marks
SHORTEST_REPEAT = 6  # tokens
DEPTH = 2 / 3  # of the layer that is read. Those above it are left to turn the marks into a score
WEIGHT = 20.0  # where a comparison's votes weigh 1. Most tokens are easy, so their mean loss is small
DIRECTION_LENGTH = 4.0
LARGEST_STATE = 1.5  # as a root mean square. A normalised layer's is about 1
PRIOR_LOG_ODDS = -2.0  # most tokens have no mark


def marks_of(sequence: Tokens, unanswered: Tokens, unpadded: Tokens | None = None) -> np.ndarray:
    """Return [T, 2]: whether each token is in a run that the answer has twice, and whether it is filler.

    `unanswered` is the sequence with an empty answer, and `unpadded` the sequence before any filler was added.
    """
    marks = np.zeros((len(sequence), 2), dtype=bool)
    answer_start = shared_start(sequence, unanswered)
    starts = range(answer_start, len(sequence) - SHORTEST_REPEAT + 1)
    runs = {start: sequence[start : start + SHORTEST_REPEAT] for start in starts}
    times_seen = Counter(runs.values())
    for start, run in runs.items():
        if times_seen[run] > 1:
            marks[start : start + SHORTEST_REPEAT, REPEATED] = True
    if unpadded is not None:
        before = shared_start(sequence, unpadded)
        after = shared_start(sequence[before:][::-1], unpadded[before:][::-1])
        marks[before : len(sequence) - after, FILLER] = True
    return marks


def shared_start(first: Tokens, second: Tokens) -> int:
    """The number of tokens with which both begin."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def marking_loss(states: Sequence[Tensor], marks: Sequence[np.ndarray]) -> Tensor:
    """Return the weighted cross-entropy of one example's marks, given the hidden states [T, d] of each of its texts."""
    tokens = torch.cat(list(states))
    labels = tokens.new_tensor(np.concatenate(marks))
    # Where layers are not normalised, states can be so large that this loss would drown the votes.
    sizes = tokens.square().mean(1, keepdim=True).sqrt()
    tokens = tokens / (sizes / LARGEST_STATE).clamp(min=1)
    width = tokens.shape[1]
    directions = generator(0, "marks").normal(0, DIRECTION_LENGTH / width**0.5, (width, 2))
    log_odds = tokens @ tokens.new_tensor(directions) + PRIOR_LOG_ODDS
    return WEIGHT * functional.binary_cross_entropy_with_logits(log_odds, labels, reduction="sum") / len(labels)
