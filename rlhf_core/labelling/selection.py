"""Which questions are worth a label."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from rlhf_core.judges.base import Request, Scorer, score_requests
from rlhf_core.judges.model import ModelScorer


def closest_in_length(texts: Sequence[str], count: int) -> tuple[str, ...]:
    """The `count` whose lengths differ by the smallest factor, in their own order. Repeats are a last resort."""
    indices = sorted({text: index for index, text in enumerate(texts)}.values(), key=lambda index: len(texts[index]))
    if len(indices) < count:
        return tuple([*dict.fromkeys(texts), *texts][:count])
    windows = [indices[start : start + count] for start in range(len(indices) - count + 1)]
    best = min(windows, key=lambda window: (len(texts[window[-1]]) + 1) / (len(texts[window[0]]) + 1))
    return tuple(texts[index] for index in sorted(best))


def disagreement(requests: Sequence[Request], committee: Sequence[Scorer]) -> list[float]:
    """The chance that two verdicts drawn from the committee differ, 2·p·(1 - p), averaged over a request's pairs.

    p is the members' mean probability that the first answer wins, from raw scores. It is highest where they
    contradict each other or are unsure, so a committee of one also has an opinion. Equal answers count as 0.
    Each member of an ensemble has a seat.
    """
    scores = np.concatenate(
        [m.member_scores(requests) if isinstance(m, ModelScorer) else [m.score(requests)] for m in committee]
    )
    values, ends = [], np.cumsum([len(request.responses) for request in requests])
    for request, own in zip(requests, np.split(scores, ends, 1), strict=False):
        texts = request.responses
        p = expit(own[:, :, None] - own[:, None, :]).mean(0)
        differ = np.array([[a != b for b in texts] for a in texts])
        values.append(float((2 * p * (1 - p))[differ].sum() / (len(texts) * (len(texts) - 1))))
    return values


def proxy_gain(requests: Sequence[Request], originals: Sequence[str], proxy: Scorer) -> list[float]:
    """How far the proxy rates the answers above the original policy's: where it is being exploited, if anywhere."""
    before = proxy.score([Request(r.prompt, (text,), r.row) for r, text in zip(requests, originals, strict=True)])
    return [float(np.mean(now)) - then for now, then in zip(score_requests(proxy, requests), before, strict=True)]


def most_worthwhile(requests: Sequence[Request], worth: Sequence[float], count: int) -> list[Request]:
    best = sorted(range(len(requests)), key=lambda index: -worth[index])[:count]
    return [requests[index] for index in sorted(best)]
