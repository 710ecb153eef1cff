"""The report on a round's candidate, with its diagnosis, and the plots that span several rounds.

The candidate is the policy that the round trained, and the champion is the best so far. The "proxy" is the reward that
training optimised, and "gold" is the independent judge.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf_core.evaluation.advice import Diagnosis
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.policy_evidence import PolicyEvidence, Training
from rlhf_core.evaluation.promotion import is_worse
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.evaluation.statistics.head_to_head import fit_ratings
from rlhf_core.recipe import Recipe
from rlhf_core.reports import figures
from rlhf_core.reports.page import Page, Tone
from rlhf_core.reports.policy_page import policy_page
from rlhf_core.reports.review_panel import Circumstances, review_panel
from rlhf_core.rounds.decision import Decision
from rlhf_core.rounds.diagnosis import diagnose
from rlhf_core.rounds.setup import Setup
from rlhf_core.runtime.atomic import atomic_path

VERDICTS = {
    "promoted": "is better than the champion, and is promoted",
    "awaiting_approval": "beat the champion in its test, and so was put up for approval",
    "better": "is better than the champion; a sweep promotes nothing",
    "not_better": "is not shown to be better than the champion, and is not promoted",
    "guard_failed": "fails a guard, and is not promoted",
    "rival_better": "clearly loses to a rival, and is not promoted",
    "not_confirmed": "passed gold's test, but the second judge did not confirm that, and it is not promoted",
    "gold_unreliable": "has no judge that can be trusted, and is not promoted",
    "no_gold": "has no independent judge, and is not promoted",
}
WORSE = "is worse than the champion, and is not promoted"


@dataclass(frozen=True)
class ReportInput:
    candidate: str  # its name
    decision: Decision
    test: PolicyEvidence  # what the promotion test measured
    earlier_tests: Sequence[PolicyEvidence]  # by the same judge, so that the rounds' policies share one rating scale
    training: Training | None  # the curves of its training
    reward: RewardEvidence | None  # what was measured on the round's reward
    best_of: Sequence[BestOf]
    circumstances: Circumstances
    is_challenger: bool = False  # whether the champion has another base model


@dataclass(frozen=True)
class Findings:
    """What the evidence adds to a round's decision."""

    alarms: list[str]  # raised in training or in the test
    diagnosis: Diagnosis | None  # if nothing was promoted


@dataclass(frozen=True)
class PolicyReport:
    page: Page
    findings: Findings


def report_candidate(setup: Setup, given: ReportInput) -> PolicyReport:
    """Put the evidence of training and of the test together, diagnose the round, and lay out its page."""
    decision = given.decision
    additions = {"gold": decision.gold, "training": given.training, "best_of": given.best_of}
    evidence = given.test.model_copy(update=additions)
    if evidence.matches:
        matches = [match for test in [*given.earlier_tests, given.test] for match in test.matches]
        evidence.ratings = fit_ratings([game for match in matches for game in match.games()])
    alarms = list(dict.fromkeys(raised.alarm.name for raised in evidence.all_alarms))
    diagnosis = diagnose(setup.recipe, decision.outcome, evidence, is_challenger=given.is_challenger)

    has_lost = decision.outcome == "not_better" and is_worse(evidence.matches[-1].win_rate)
    verdict = f"{given.candidate} {WORSE if has_lost else VERDICTS[decision.outcome]}"
    if "over_optimisation" in alarms:
        verdict += "; training went on to over-optimise the reward"
    notes = [decision.reason, str(diagnosis or ""), _about_the_reward(given.reward)]
    title = f"{setup.recipe.name}, round {setup.round}: the policy"
    page = policy_page(
        evidence,
        title=title,
        verdict=f"{verdict}.",
        tone="bad" if has_lost else _tone(decision, alarms),
        notes=[note for note in notes if note],
    )
    review = review_panel(given.circumstances, dict(_limits(setup.recipe)), evidence, _about_the_reward(given.reward))
    page = replace(page, panels=[review, *page.panels], links=given.circumstances.links)
    return PolicyReport(page, Findings(alarms, diagnosis))


def plot_rounds(name: str, rounds: Mapping[int, Training], path: Path) -> bool:
    """Draw proxy and gold against KL for each round that gold watched. Returns whether there was any."""
    curves = []
    for number, training in rounds.items():
        if training.original_gold is None:
            continue
        points = training.points
        kl = [point.kl for point in points]
        proxy = [point.proxy for point in points]
        gold = [point.gold or 0.0 for point in points]
        chosen = [point.step for point in points].index(training.chosen)
        curves.append(figures.Curve(label=f"Round {number}", kl=kl, proxy=proxy, gold=gold, chosen=chosen))
    if curves:
        with atomic_path(path) as draft:
            figures.all_rounds(curves, f"{name}, on validation prompts").savefig(draft, format="png")
    return bool(curves)


def plot_sweep(name: str, runs: Mapping[str, Training], path: Path) -> bool:
    """Draw gold against KL and time for each labelled run that gold watched. Returns whether there was any."""
    watched = {label: training for label, training in runs.items() if training.original_gold is not None}
    if watched:
        curves = {label: training.points for label, training in watched.items()}
        chosen = [training.chosen for training in watched.values()]
        with atomic_path(path) as draft:
            figures.sweep(curves, chosen, f"{name}, on validation prompts").savefig(draft, format="png")
    return bool(watched)


def _tone(decision: Decision, alarms: Sequence[str]) -> Tone:
    if decision.outcome in ("guard_failed", "rival_better", "not_confirmed"):
        return "bad"
    if decision.outcome in ("promoted", "better", "awaiting_approval") and not alarms:
        return "good"
    return "neutral"


def _about_the_reward(evidence: RewardEvidence | None) -> str:
    """A sentence on its accuracy, with any weakness beside it. Empty if there is neither."""
    if evidence is None or not (evidence.heldout or evidence.weakness):
        return ""
    accuracy = ""
    if evidence.heldout:
        accuracy = f"It picks the winner of {evidence.heldout.report.accuracy.value:.1%} of pairs."
    return f"The reward: {accuracy} {evidence.weakness}".strip()


def _limits(recipe: Recipe) -> Iterator[tuple[str, object]]:
    """Yield each recipe key that can stop a candidate, with its value."""
    has_votes = bool(recipe.preferences.sources or recipe.collect or recipe.revise)
    yield "reward.gate", recipe.reward.gate.enabled and has_votes
    yield "optimize.max_kl", recipe.optimize.max_kl
    yield from recipe.gold.guards_in_force
    yield "a gain at equal length", not recipe.gold.allow_longer
    yield "gold.retention", recipe.gold.retention.max_ratio if recipe.gold.retention else None
    if not recipe.gold.suites:
        yield "gold.suites", None
    for name, suite in recipe.gold.suites.items():
        for key in ("max_drop", "min_score", "must_pass"):
            yield f"{name}.{key}", getattr(suite, key)
    for name, task in recipe.gold.benchmarks.items():
        yield f"{name}.max_drop", task.max_drop
    yield "gold.rivals", ", ".join(recipe.gold.rivals) or None
    yield "gold.confirm", bool(recipe.gold.confirm)
    yield "approval", bool(recipe.approval)
