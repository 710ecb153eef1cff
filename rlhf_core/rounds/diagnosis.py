"""Why a round promoted nothing, read from its own curves, and the settings to try next.

Gold is the independent judge that decides a promotion. The proxy is the reward that training raised. An override is
what follows one `--set` on the command line.
"""

from rlhf_core.evaluation.advice import Diagnosis
from rlhf_core.evaluation.guards import FAULT_GUARDS
from rlhf_core.evaluation.policy_evidence import PolicyEvidence, Training
from rlhf_core.evaluation.promotion import SequentialTest, is_worse, prompts_needed
from rlhf_core.policy.settings import LOOP_PENALTY
from rlhf_core.recipe import Recipe

BARELY_MOVED = 0.5  # KL from the starting policy, in nats an answer
# A lead that did not pass the test is likely, or possibly, real at these p-values.
LIKELY_REAL = 0.05
POSSIBLY_REAL = 0.2
SOME_LEAD = 0.35  # without a lead at this p-value in the test, a rising curve is taken for noise


def diagnose(
    recipe: Recipe, outcome: str, evidence: PolicyEvidence, *, is_challenger: bool = False
) -> Diagnosis | None:
    """Name the likeliest cause of a round's outcome, with a remedy. None for a candidate that passed."""
    if outcome == "no_gold":
        return Diagnosis("no_gold", "No judge tested it. Give the recipe a `gold.judge`.", [])
    if outcome == "gold_unreliable" and evidence.matches and evidence.matches[-1].merit.p_at_worst:
        message = "Gold gave no verdict too often. Let a model read and write more, or a function return None less."
        return Diagnosis("gold_abstained", message, [])
    if outcome == "gold_unreliable":
        message = "The votes are too few or too noisy to train a judge on. Add votes, or give a `gold.judge`."
        return Diagnosis("reward_too_weak", message, _better_reward(recipe))
    if outcome == "guard_failed":
        return _failed_guard(recipe, evidence)
    if outcome == "not_confirmed":
        message = "Gold and the second judge disagree. Read the answers, and then mend gold's rubric or the votes."
        return Diagnosis("not_confirmed", message, [])
    if outcome == "rival_better" and evidence.test and evidence.test.passed:
        message = "It beats the champion, but a rival is better still. Train for longer, or use a stronger base."
        return Diagnosis("rival_better", message, _train_for_longer(recipe))
    if outcome == "not_better" and is_challenger and is_worse(evidence.matches[-1].win_rate):
        message = "The new base model is still behind the champion, which has had its rounds. Train it for longer."
        return Diagnosis("base_behind", message, _train_for_longer(recipe))
    if outcome in ("not_better", "rival_better"):
        return _not_better(recipe, evidence)
    return None


def _not_better(recipe: Recipe, evidence: PolicyEvidence) -> Diagnosis:
    """Diagnose a candidate that did not beat the champion. The causes are tried from the most certain to the least."""
    training = evidence.training
    test = evidence.test
    candidate = evidence.entrants[-1]
    distance = training.distance if training else (candidate.kl or 0.0)
    if test and test.passed and any(match.merit.p_at_equal_length > test.threshold for match in evidence.matches[-1:]):
        return _only_longer(recipe)
    if distance < BARELY_MOVED and not _leads(test, LIKELY_REAL):
        return _barely_moved(recipe, distance)
    if test and (_leads(test, LIKELY_REAL) or _too_few_families(test)):
        return _too_few_prompts(recipe, test, evidence.test_ran_short)
    if training and training.passed_over:
        message = f"Gold preferred a checkpoint that a guard refused: {'; '.join(training.passed_over)}."
        return Diagnosis("guard", message, _stay_closer(recipe))
    if training and _is_exploited(training):
        message = "The reward was exploited: it kept rising while gold fell. Hold the policy closer, or add votes."
        return Diagnosis("reward_exploited", message, _stay_closer(recipe))
    if training and _is_still_rising(training) and _leads(test, SOME_LEAD):
        return _still_rising(recipe, training)
    if test and _leads(test, POSSIBLY_REAL):
        return _too_few_prompts(recipe, test, evidence.test_ran_short)
    remedy = "It needs more or better votes." if recipe.learns_from_votes else "Check that the two agree."
    message = f"The reward is too weak a guide: the policy moved, and gold did not follow. {remedy}"
    return Diagnosis("reward_too_weak", message, _better_reward(recipe))


def _leads(test: SequentialTest | None, p_value: float) -> bool:
    """Whether the candidate won more test prompts than it lost, with at most this p-value."""
    return test is not None and test.signs.wins > test.signs.losses and test.signs.p_value <= p_value


def _too_few_families(test: SequentialTest) -> bool:
    """Whether the candidate leads, but on too few families of similar prompts for any lead to pass the test."""
    return test.signs.wins > test.signs.losses and test.signs.leaning_families < test.families_needed


def _is_exploited(training: Training) -> bool:
    """Whether training raised the alarm for a proxy that rises while gold falls."""
    return any(raised.alarm.name == "over_optimisation" for raised in training.alarms)


def _is_still_rising(training: Training) -> bool:
    """Whether gold was at its best when training ended. Where only people judge, the proxy stands in."""
    gold = [point.gold for point in training.points if point.gold is not None]
    if gold:
        return len(gold) > 1 and gold[-1] > max(gold[:-1])
    proxy = [point.proxy for point in training.points]
    quarter = len(proxy) // 4
    if quarter == 0:
        return False
    last_quarter = proxy[-quarter:]
    quarter_before = proxy[-2 * quarter : -quarter]
    return sum(last_quarter) > sum(quarter_before)


def _only_longer(recipe: Recipe) -> Diagnosis:
    """Advise on a candidate that wins, and whose wins its length could explain."""
    message = (
        "Its lead may be only that its answers are longer. If that is what you want, set `gold.allow_longer: true`."
    )
    return Diagnosis("only_longer", message, ["reward.debias_length=true"] if _can_debias(recipe) else [])


def _can_debias(recipe: Recipe) -> bool:
    return recipe.learns_from_votes and recipe.optimize.needs_reward and not recipe.reward.debias_length


def _barely_moved(recipe: Recipe, distance: float) -> Diagnosis:
    """Advise larger steps, for a policy that training hardly changed."""
    settings = recipe.optimize
    message = f"The policy barely moved: its KL from where it started reached only {distance:z.2f}."
    if settings.fixed_rate is None:
        overrides = [f"optimize.steps={2 * settings.steps}", f"optimize.kl_per_step={2 * settings.step_kl:.3g}"]
    elif settings.method.default_learning_rate is None:
        message += " Without a `learning_rate`, the rate is paced to suit the model."
        overrides = ["optimize.learning_rate=null"]
    else:
        overrides = [f"optimize.learning_rate={5 * settings.fixed_rate:.1e}"]
    return Diagnosis("barely_moved", message, overrides)


def _train_for_longer(recipe: Recipe) -> list[str]:
    """The overrides for twice as many steps of the same size."""
    settings = recipe.optimize
    overrides = [f"optimize.steps={2 * settings.steps}"]
    if settings.is_paced:  # by default, a longer paced run takes smaller steps
        overrides.append(f"optimize.kl_per_step={settings.step_kl:.3g}")
    return overrides


def _still_rising(recipe: Recipe, training: Training) -> Diagnosis:
    """Advise more steps or, if a limit on KL ended training early, twice that limit."""
    settings = recipe.optimize
    overrides = _train_for_longer(recipe)
    if training.points[-1].step < settings.steps:
        limits = {"kl_budget": settings.kl_budget, "max_kl": settings.max_kl}
        raised_limits = [f"optimize.{key}={2 * limit:g}" for key, limit in limits.items() if limit]
        if raised_limits:
            overrides = raised_limits
    return Diagnosis("still_rising", f"It was still improving when training stopped: {training.stopped}.", overrides)


def _too_few_prompts(recipe: Recipe, test: SequentialTest, ran_short: bool) -> Diagnosis:
    """Advise a larger test. `ran_short` means that the test could not get the prompts that it already asked for."""
    needed = max(prompts_needed(test), 2 * recipe.gold.prompts)
    message = f"The candidate leads, and {test.signs.prompts:,} test prompts are too few to show it."
    if ran_short:
        message += (
            f" It needs about {needed:,}: add different prompts or, if the judge's `max_calls` ran out, raise that. "
            "A larger gain would show on fewer."
        )
        return Diagnosis("too_few_test_prompts", message, _train_for_longer(recipe))
    key = "gold.max_prompts" if recipe.gold.max_prompts or len(test.looks) > 1 else "gold.prompts"
    return Diagnosis("too_few_test_prompts", message, [f"{key}={max(needed, recipe.gold.max_prompts or 0)}"])


def _failed_guard(recipe: Recipe, evidence: PolicyEvidence) -> Diagnosis:
    """Advise on the guard, a limit on how far answers may move from earlier ones, that the candidate failed."""
    settings = recipe.optimize
    failed = evidence.entrants[-1].failed_guards
    if not failed and any(check.failure for check in evidence.entrants[-1].checks):
        return Diagnosis("guard", "A suite, a benchmark or the retention text stopped it.", _stay_closer(recipe))
    if {"max_looping_increase", "max_repetition_increase"} & set(failed) and settings.is_online:
        penalty = 2 * (settings.loop_penalty or LOOP_PENALTY)
        return Diagnosis("guard", "A guard stopped it: its answers repeat.", [f"optimize.loop_penalty={penalty:g}"])
    if "max_unfinished_increase" in failed and settings.is_online and settings.max_new_tokens:
        message = "A guard stopped it: more of its answers never end. Training may have seen only their openings."
        return Diagnosis("guard", message, ["optimize.max_new_tokens=null"])
    if "max_length_ratio" in failed and _can_debias(recipe):
        return Diagnosis("guard", "A guard stopped it: its answers grew too long.", ["reward.debias_length=true"])
    if failed and set(failed) <= set(FAULT_GUARDS):
        return Diagnosis("guard", "A guard stopped it: more of its answers repeat or never end.", _stay_closer(recipe))
    message = "A guard stopped it: it moved too far from the original. If that is meant, relax the guard."
    return Diagnosis("guard", message, _stay_closer(recipe))


def _stay_closer(recipe: Recipe) -> list[str]:
    """The overrides that hold the policy closer to its reference: the algorithm's own, or else a shorter run."""
    overrides = recipe.optimize.method.overrides_to_stay_closer()
    if overrides:
        return overrides
    half_the_steps = max(1, recipe.optimize.steps // 2)
    half_the_interval = max(1, recipe.gold.every // 2)
    return [f"optimize.steps={half_the_steps}", f"gold.every={half_the_interval}"]


def _better_reward(recipe: Recipe) -> list[str]:
    """The overrides for a stronger training signal: more votes, else more epochs on them, else larger batches."""
    if recipe.collect:
        return [f"collect.prompts={2 * recipe.collect.prompts}"]
    if recipe.learns_from_votes and recipe.optimize.needs_reward:
        return [f"reward.epochs={recipe.reward.epochs + 1}"]
    return [f"optimize.batch_size={2 * recipe.optimize.batch_size}"]
