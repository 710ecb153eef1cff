"""Sharing a language model's `max_calls` between collection and gold, so that a round can always finish.

"Gold" is the judge that evaluates the trained policy, and that training does not learn from. One language model
may be both that judge and the one that labels collected answers, and the two then spend the same budget.
"""

import math
from dataclasses import dataclass

from rlhf_core.data.splits.sides import Split
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.probes import MOST_PROBED_TEXTS
from rlhf_core.judges.kind import Judge
from rlhf_core.judges.llm.kinds import calls_spent
from rlhf_core.judges.settings import SumJudge
from rlhf_core.rounds.setup import RoundPolicies, Setup

TRIAL_ANSWERS = 4  # with which each scorer is tried as a round starts


@dataclass(frozen=True)
class Allowance:
    prompts: int  # how many prompts collection can afford to have labelled
    reserve: int  # how many calls collection must leave for gold


def share_calls(setup: Setup, policies: RoundPolicies, split: Split) -> Allowance:
    """Work out how much may be collected. Raises InputError if `max_calls` cannot pay for a round."""
    collect = setup.recipe.collect
    gold = setup.recipe.gold_judge
    gold_calls = _calls_for_gold(setup, policies, split)
    _check_calls_for_rollouts(setup)
    if collect is None:
        return Allowance(prompts=0, reserve=0)
    labeller = collect.judge
    calls_for_a_prompt = labeller.calls_to_compare(collect.responses) + collect.responses * labeller.calls_to_score
    limit = collect.judge.call_limit
    if limit is None or not calls_for_a_prompt:
        return Allowance(prompts=collect.prompts, reserve=0)

    reserve = 0
    if gold and gold_calls:
        is_same_judge = setup.identify(gold).identity == setup.identify(collect.judge).identity
        if is_same_judge:
            reserve = gold_calls
    # A scorer cannot stop halfway through a batch, so its trials must be allowed for as well.
    trials = TRIAL_ANSWERS * labeller.calls_to_score
    if trials:
        trials += 1  # the call that shows whether its server answers
    affordable = (limit - reserve - trials) // calls_for_a_prompt
    if affordable < 1:
        raise InputError(
            f"`max_calls` buys no vote: a prompt takes {calls_for_a_prompt} calls, and gold {reserve:,}. Raise it."
        )
    return Allowance(min(collect.prompts, affordable), reserve)


def affordable_test_prompts(setup: Setup, policies: RoundPolicies, gold: Judge) -> int | None:
    """How many test prompts the rest of the round's `max_calls` pays for. None if gold has no such limit."""
    settings = gold.settings
    if settings.call_limit is None:
        return None
    to_compare = policies.opponents * settings.calls_to_compare(2)
    to_score = (policies.opponents + 1) * settings.calls_to_score
    rivals_answers = len(setup.recipe.gold.rivals) * setup.recipe.gold.prompts
    left = settings.call_limit - calls_spent(setup.judge_context(gold.identity))
    left -= rivals_answers * (settings.calls_to_compare(2) + settings.calls_to_score)
    return int(left) // (to_compare + to_score)


def _check_calls_for_rollouts(setup: Setup) -> None:
    """Raise InputError if the reward, or a part of it, is a language model that cannot pay to score every rollout."""
    recipe = setup.recipe
    reward = recipe.reward.judge
    if reward is None:
        return
    rollouts = recipe.optimize.steps * recipe.optimize.batch_size
    judges = reward.part_judges if isinstance(reward, SumJudge) else {"reward.judge": reward}
    for name, judge in judges.items():
        calls = rollouts * judge.calls_to_score
        if judge.call_limit is not None and calls > judge.call_limit:
            raise InputError(
                f"`{name}` takes {calls:,} calls to score the rollouts alone, and its `max_calls` is "
                f"{judge.call_limit:,}. Raise that, or lower `optimize.steps`."
            )


def _calls_for_gold(setup: Setup, policies: RoundPolicies, split: Split) -> int:
    """The most calls that gold can take in validation and on the test's first batch of prompts.

    Raises InputError if its `max_calls` is below that.
    """
    recipe = setup.recipe
    judge = recipe.gold_judge
    if judge is None:
        return 0
    evaluations = math.ceil(recipe.optimize.steps / recipe.gold.every)
    if policies.start != policies.original:
        evaluations += 1  # the policy before training is compared with the original too
    validated = min(len(split.pool("validation")), recipe.gold.validation_prompts or recipe.gold.prompts)
    tested = min(len(split.pool("test")), recipe.gold.prompts)
    opponents = policies.opponents + len(recipe.gold.rivals)
    comparisons = evaluations * validated + opponents * tested
    answers = (evaluations + 1) * validated + (opponents + 1) * tested
    if recipe.reward.judge == judge:
        # As the reward it also scores the rollouts and the probes. What gold has scored is then found in the log.
        answers += recipe.optimize.steps * recipe.optimize.batch_size + MOST_PROBED_TEXTS
    calls = comparisons * judge.calls_to_compare(2) + answers * judge.calls_to_score
    if judge.call_limit is not None and calls > judge.call_limit:
        raise InputError(
            f"Gold may take {calls:,} calls in this round, and `max_calls` is {judge.call_limit:,}. Raise that, "
            "lower `gold.prompts`, raise `gold.every`, or give another `gold.judge`."
        )
    return calls
