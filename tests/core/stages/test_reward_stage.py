"""Which votes a round's reward models are trained on."""

import pytest

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.errors import InputError
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.setup import Setup
from rlhf_core.stages.reward import GOLD_JUDGE, SINGLE_MODEL, RewardInput, train_reward

PROMPT = "Why is the sky blue?"


@pytest.mark.parametrize(
    ("role", "side", "judge_share", "cause"),
    [
        (SINGLE_MODEL, "train", 0.999, "went to the `holdout` judge.*lower `split.judge`"),
        (GOLD_JUDGE, "train", 0.001, "went to the reward.*raise `split.judge`"),
        (SINGLE_MODEL, "test", 0.4, "No vote is on a training prompt"),
    ],
)
def test_a_model_that_the_split_leaves_no_votes_says_where_they_went(role, side, judge_share, cause):
    recipe = Recipe(
        name="few", policy={"model": "unused"}, preferences={"sources": ["unused.csv"]}, split={"judge": judge_share}
    )
    split = Split([SplitPrompt(PROMPT, side=side, family=PROMPT, in_pool=True)])
    votes = [Comparison(PROMPT, (Response("good"), Response("bad")), (Vote((0, 1)),))]
    given = RewardInput(role, base=None, split=split, comparisons=votes, typical=None)
    with pytest.raises(InputError, match=cause):
        train_reward(Setup(recipe), given, workdir=None)
