import pytest

from rlhf_core.evaluation.alarms import Alarm
from rlhf_core.evaluation.guards import Traits
from rlhf_core.evaluation.policy_evidence import Entrant, Point, PolicyEvidence, RaisedAlarm, Training
from rlhf_core.evaluation.promotion import SequentialTest
from rlhf_core.evaluation.statistics.sign_test import sign_test
from rlhf_core.recipe import load_recipe
from rlhf_core.rounds.diagnosis import diagnose

RECIPE = """
name: a
policy: {model: m}
prompts: {source: p}
collect: {judge: {kind: math}}
optimize: {steps: 20, max_new_tokens: 48}
"""
EXPLOITED = [RaisedAlarm("step 20", Alarm("over_optimisation", "", []))]


def evidence(gold, kl=8.0, wins=50, losses=50, guard=None, **training):
    points = [Point(10 * index, kl * index / 2, float(index), score) for index, score in enumerate(gold)]
    traits = Traits(10, 0.9, 0.0, 0.1, 3.0)
    signs = sign_test([1] * wins + [0] * losses, range(wins + losses))
    account = {"points": points, "original_gold": 0, "chosen": 20, "stopped": "all steps are done", "alarms": []}
    return PolicyEvidence(
        entrants=[
            Entrant("policy", traits, 0.0, None, None, [], [], failed) for failed in ([], [guard] if guard else [])
        ],
        training=Training(**account | training),
        test=SequentialTest(1, [signs.prompts], signs),
    )


CASES = {
    "barely_moved": ("not_better", evidence([0, 0.01, 0.02], kl=0.1)),
    "still_rising": ("not_better", evidence([0, 0.1, 0.2], wins=53, losses=47)),
    "reward_too_weak": ("not_better", evidence([0, 0.01, -0.01])),
    "reward_too_weak, a rise by luck": ("not_better", evidence([0, 0.01], wins=45, losses=55)),
    "reward_exploited": ("not_better", evidence([0, 0.3, -0.5], alarms=EXPLOITED)),
    "too_few_test_prompts": ("not_better", evidence([0, 0.1, 0.2], wins=59, losses=41)),
    "too_few_test_prompts, all won": ("not_better", evidence([0, 0.1, 0.2], wins=4, losses=0)),
    "too_few_test_prompts, despite a guard": ("not_better", evidence([0, 0.1], wins=59, losses=41, passed_over=["x"])),
    "reward_too_weak, moved in the last step": ("not_better", evidence([0, 0], kl=4.0, kl_to_start=0.0)),
    "guard, short": ("guard_failed", evidence([0, 0.1, 0.2], guard="min_length_ratio")),
    "guard, long": ("guard_failed", evidence([0, 0.1, 0.2], guard="max_length_ratio")),
    "guard, unfinished": ("guard_failed", evidence([0, 0.1, 0.2], guard="max_unfinished_increase")),
    "guard, loops": ("guard_failed", evidence([0, 0.1, 0.2], guard="max_looping_increase")),
    "guard, in training": ("not_better", evidence([0, 0.1, 0.2], passed_over=["length ratio is 0.2"])),
}


@pytest.mark.parametrize("method", ["learning_rate=null", "learning_rate=1e-6", "algorithm=dpo", "algorithm=grpo"])
@pytest.mark.parametrize("case", CASES)
def test_each_cause_is_found_and_its_remedy_is_a_valid_change(tmp_path, case, method):
    path = tmp_path / "recipe.yaml"
    path.write_text(RECIPE)
    recipe = load_recipe(path, [f"optimize.{method}"])
    diagnosis = diagnose(recipe, *CASES[case])
    assert diagnosis.cause == case.partition(",")[0]
    assert load_recipe(path, [f"optimize.{method}", *diagnosis.overrides]) != recipe
    assert f"--set {diagnosis.overrides[0]}" in str(diagnosis)
    assert diagnose(recipe, "promoted", CASES[case][1]) is None
