"""A reward model that reads both answers at once (Jiang et al. 2023).

With f its score, the log-odds that A beats B are f(A, B) - f(B, A). So their order cannot matter, and the model is
trained just as a scalar one is, on "responses" that are the two orders.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlhf_core.data.records import Comparison, Response
from rlhf_core.reward.model import RewardModel

SHARE_FOR_AN_ANSWER = 3 / 8  # of the tokens read
LABEL_TOKENS = 4  # room for "Answer A:" within that share


def both_orders(model: RewardModel, first: str, second: str) -> tuple[str, str]:
    """Return the two texts that the model scores for a pair: one with `first` as answer A, and one with `second`.

    Where texts are cut, each answer is first cut to its share, or a long answer A would push answer B out.
    """
    first = _cut_to_share(model, model.visible(first).strip())
    second = _cut_to_share(model, model.visible(second).strip())
    return f"\n\nAnswer A: {first}\n\nAnswer B: {second}", f"\n\nAnswer A: {second}\n\nAnswer B: {first}"


def _cut_to_share(model: RewardModel, text: str) -> str:
    """Cut the end off an answer that takes more than its share of the model's length limit."""
    if model.scoring.max_length is None:
        return text
    limit = max(1, int(SHARE_FOR_AN_ANSWER * model.scoring.max_length) - LABEL_TOKENS)
    tokens = model.encoder.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) <= limit:
        return text
    return model.encoder.decode(tokens[:limit])


def as_orders(model: RewardModel, comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Turn comparisons into a pairwise model's training data: one comparison for each pair that has a vote.

    Its two responses are the pair's two orders, and a vote for an answer is a vote for the order that puts it first.
    """
    converted = []
    for comparison in comparisons:
        for pair in comparison.pairs():
            first = comparison.responses[pair.first]
            second = comparison.responses[pair.second]
            orders = tuple(Response(text) for text in both_orders(model, first.whole_text, second.whole_text))
            votes = []
            for vote in comparison.votes:
                ranks = (vote.ranks[pair.first], vote.ranks[pair.second])
                if None not in ranks:
                    votes.append(replace(vote, ranks=ranks, shown=None))
            converted.append(Comparison(comparison.prompt, orders, tuple(votes)))
    return converted
