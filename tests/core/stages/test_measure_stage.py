"""Which votes a round's reward is measured on."""

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.data.splits.unseen import TrainingPrompts
from rlhf_core.judges.settings import FunctionJudge
from rlhf_core.recipe import load_recipe
from rlhf_core.rounds.setup import Setup
from rlhf_core.runtime.reporter import SILENT
from rlhf_core.stages.measure import MeasureInput, measure_reward
from tests import tiny

LEARNED = "How long should I boil an egg if I want the yolk to stay soft?"
NEAR_DUPLICATE = "how long should I boil an egg, if I want the yolk to stay soft"
UNSEEN = ["Name a river in Peru.", "Why is the sky blue?"]


def split_of(prompts, side):
    return Split([SplitPrompt(prompt, side=side, family=prompt, in_pool=True) for prompt in prompts])


def test_a_borrowed_reward_is_not_measured_on_its_training_prompts_or_their_near_duplicates(tmp_path):
    setup = Setup(load_recipe(tiny.write_project(tmp_path)))
    prompts = [LEARNED, NEAR_DUPLICATE, *UNSEEN]
    given = MeasureInput(
        reward=setup.identify(FunctionJudge(function=f"{tmp_path}/judge.py:score")),
        split=split_of(prompts, "heldout"),
        samples=[],
        comparisons=[Comparison(prompt, (Response("good"), Response("bad")), (Vote((0, 1)),)) for prompt in prompts],
        training=TrainingPrompts("lender", split_of([LEARNED], "train"), setup.recipe.split.similarity),
    )
    assert measure_reward(setup, given, SILENT).heldout.report.accuracy.count == len(UNSEEN)
