"""A linear reward on an answer's length and on its mean hidden state in the untrained model.

A strong penalty on its weights keeps it from learning answers by heart, so from a few hundred it predicts new votes
better than a fine-tuned model does. It pays for any padding, so it is only a teacher, and is never stored.

Shapes: N answers, P pairs, F features, of which the last is the log of the length.
"""

from collections.abc import Sequence

import numpy as np
import torch

from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.kernels.packing import Tokens
from rlhf_core.reward.logistic import WEAK_RIDGE, fit_logistic
from rlhf_core.reward.marking import DEPTH, shared_start
from rlhf_core.reward.model import RewardModel

Answer = tuple[Prompt, str]

# The penalty on the hidden state's weights. `_fit` scales it by the answers' distances and their number of pairs.
RIDGE = 0.5
# Scores that fit the training votes are too sure of new ones, and a steep slope on length makes padding pay.
SHRINKAGE = 0.8
ANSWERS_AT_ONCE = 64


def linear_scores(model: RewardModel, comparisons: Sequence[Comparison], wanted: Sequence[Answer]) -> np.ndarray:
    """Fit the linear reward to the comparisons, and return its scores for the `wanted` answers.

    The answers that were voted on average 0. The model must be able to read every answer. In a distributed run, every
    process must call this.
    """
    index_of: dict[Answer, int] = {}
    pairs = []
    for comparison in comparisons:
        answers = [(comparison.prompt_of(response), response.text) for response in comparison.responses]
        indices = [index_of.setdefault(answer, len(index_of)) for answer in answers]
        pairs += [(indices[pair.first], indices[pair.second], pair.share) for pair in comparison.pairs()]
    firsts, seconds, shares = map(np.array, zip(*pairs, strict=True))

    voted_on = _features(model, list(index_of))
    weights = _fit(voted_on[firsts] - voted_on[seconds], shares, pairs_per_answer=len(pairs) / len(index_of))
    return SHRINKAGE * (_features(model, wanted) - voted_on.mean(0)) @ weights


def _fit(gaps: np.ndarray, shares: np.ndarray, pairs_per_answer: float) -> np.ndarray:
    """Return weights [F] with which each pair's gap in features [P, F] gives the log-odds that its first answer wins.

    Ridge regression finds their direction, and a logistic fit their scale.
    """
    squared_distance = np.square(gaps[:, :-1]).sum(1).mean()
    ridge = np.full(gaps.shape[1], WEAK_RIDGE)
    ridge[:-1] += RIDGE * pairs_per_answer * squared_distance
    direction = np.linalg.solve(gaps.T @ gaps + np.diag(ridge), gaps.T @ (2 * shares - 1))
    (scale,) = fit_logistic((gaps @ direction)[:, None], shares, ridge=1.0)
    return scale * direction


@torch.no_grad()
def _features(model: RewardModel, answers: Sequence[Answer]) -> np.ndarray:
    """Return [N, F]. Each process reads a share of the answers, and gets all results."""
    classifier = model.classifier
    sequences = [model.encode(prompt, text) for prompt, text in answers]
    starts = [_answer_start(model, answer, tokens) for answer, tokens in zip(answers, sequences, strict=True)]

    def mean_states(share: slice) -> list[np.ndarray]:
        means = []
        for first in range(share.start, share.stop, ANSWERS_AT_ONCE):
            rows = slice(first, min(first + ANSWERS_AT_ONCE, share.stop))
            states = classifier.read_padded(sequences[rows], DEPTH).states
            means += [each[start:].mean(0).cpu().numpy() for each, start in zip(states, starts[rows], strict=True)]
        return means

    group = classifier.hardware.group
    with classifier.hardware.inference(classifier.model):
        own_means = group.work_on_share(list(map(len, sequences)), mean_states)
    return np.column_stack([group.join(own_means), np.log1p([len(text) for _, text in answers])])


def _answer_start(model: RewardModel, answer: Answer, sequence: Tokens) -> int:
    """The position of the answer's first token or, if it has none, of the sequence's last."""
    prompt, text = answer
    after_prompt = shared_start(sequence, model.encode(prompt, ""))
    # A prompt is cut less beside an empty answer, so count from the end too.
    alone = model.encode("", text)
    answer_tokens = len(alone) - shared_start(alone, model.encode("", ""))
    return min(max(after_prompt, len(sequence) - answer_tokens), len(sequence) - 1)
