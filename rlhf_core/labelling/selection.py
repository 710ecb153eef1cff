"""Choosing which prompts and answers are worth a label."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from rlhf_core.data.transcripts import Answer, own_length
from rlhf_core.judges.base import Request, Scorer, mean_score, score_requests
from rlhf_core.judges.model import member_scores


def closest_in_length(texts: Sequence[Answer], count: int) -> tuple[Answer, ...]:
    """The `count` texts whose lengths differ by the smallest factor, in their given order.

    A text is repeated only if there are too few different ones.
    """
    index_of_text = {text: index for index, text in enumerate(texts)}
    if len(index_of_text) < count:
        distinct_first = [*index_of_text, *texts]
        return tuple(distinct_first[:count])
    by_length = sorted(index_of_text, key=own_length)
    windows = [by_length[start : start + count] for start in range(len(by_length) - count + 1)]
    closest = min(windows, key=lambda window: (own_length(window[-1]) + 1) / (own_length(window[0]) + 1))
    return tuple(sorted(closest, key=lambda text: index_of_text[text]))


def disagreement(requests: Sequence[Request], committee: Sequence[Scorer]) -> list[float]:
    """For each request, the chance that two verdicts drawn from the committee differ: 2·p·(1 - p), over its pairs.

    p is the members' mean probability that the first answer wins, from raw scores. The chance is highest where they
    contradict each other or are unsure, so a committee of one also has an opinion. Equal answers count as 0.
    Each member of an ensemble is a member of the committee.
    """
    all_scores = np.concatenate([member_scores(scorer, requests) for scorer in committee])  # [members, responses]
    chances = []
    start = 0
    for request in requests:
        texts = request.answers
        scores = all_scores[:, start : start + len(texts)]
        start += len(texts)
        gaps = scores[:, :, None] - scores[:, None, :]  # [members, first answer, second answer]
        first_wins = expit(gaps).mean(0)
        verdicts_differ = 2 * first_wins * (1 - first_wins)
        texts_differ = np.array([[first != second for second in texts] for first in texts])
        ordered_pairs = len(texts) * (len(texts) - 1)
        chances.append(float(np.nansum(verdicts_differ[texts_differ]) / ordered_pairs))
    return chances


def proxy_gain(requests: Sequence[Request], originals: Sequence[Answer], proxy: Scorer) -> list[float]:
    """For each request, how far the proxy rates its answers, on average, above the original policy's answer.

    If the proxy is being exploited anywhere, it is where this is largest.
    """
    original_requests = [
        Request.of(request.prompt, [original], request.row)
        for request, original in zip(requests, originals, strict=True)
    ]
    original_scores = [score for (score,) in score_requests(proxy, original_requests)]
    mean_scores = [mean_score(scores) for scores in score_requests(proxy, requests)]
    pairs = zip(mean_scores, original_scores, strict=True)
    return [-np.inf if mean is None or original is None else mean - original for mean, original in pairs]


def most_worthwhile(requests: Sequence[Request], worth: Sequence[float], count: int) -> list[Request]:
    """The `count` requests with the highest `worth`, in their given order."""
    best = sorted(range(len(requests)), key=lambda index: -worth[index])[:count]
    return [requests[index] for index in sorted(best)]
