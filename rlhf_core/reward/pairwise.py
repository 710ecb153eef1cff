"""A model that reads both answers at once (Jiang et al. 2023).

With f its score, the log-odds that A beats B are f(A, B) - f(B, A). So their order cannot matter, and the model is
trained just as a scalar one is, on "responses" that are the two orders.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlhf_core.data.records import Comparison, Response
from rlhf_core.reward.model import RewardModel

SHARE_FOR_AN_ANSWER = 3 / 8  # of the tokens read


def both_orders(model: RewardModel, first: str, second: str) -> tuple[str, str]:
    """Each is cut to its share first, or a long first answer would push the other out."""
    a, b = (_cut(model, text.strip()) for text in (first, second))
    return f"\n\nAnswer A: {a}\n\nAnswer B: {b}", f"\n\nAnswer A: {b}\n\nAnswer B: {a}"


def _cut(model: RewardModel, text: str) -> str:
    limit, tokenizer = max(1, int(SHARE_FOR_AN_ANSWER * model.scoring.max_length) - 4), model.encoder.tokenizer
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return text if len(tokens) <= limit else model.encoder.decode(tokens[:limit])


def as_orders(model: RewardModel, comparisons: Sequence[Comparison]) -> list[Comparison]:
    """One comparison for each pair that has a vote."""
    found = []
    for comparison in comparisons:
        for i, j in ((pair.first, pair.second) for pair in comparison.pairs()):
            texts = both_orders(model, comparison.responses[i].whole_text, comparison.responses[j].whole_text)
            votes = (replace(vote, ranks=(vote.ranks[i], vote.ranks[j]), shown=None) for vote in comparison.votes)
            found.append(
                Comparison(
                    comparison.prompt, tuple(map(Response, texts)), tuple(v for v in votes if None not in v.ranks)
                )
            )
    return found
