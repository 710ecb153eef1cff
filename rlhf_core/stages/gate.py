"""The gate, which keeps a reward that fails its checks away from the policy, and the reward's report."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.evaluation.rewards.gate import DPO_REMEDY, REMEDY, gate_failures, gate_tests_anything
from rlhf_core.recipe import Recipe
from rlhf_core.reports.page import Page
from rlhf_core.reports.reward_page import reward_page
from rlhf_core.rounds.setup import Setup


@dataclass(frozen=True)
class GateDecision:
    failures: list[str]  # a sentence for each failed check, whether or not the gate is on
    refused: bool  # True if a check failed and the gate is on
    tested: bool  # False if no check applied, as for a rule-based reward with no votes to be measured on
    message: str  # the decision in words, for the user
    remedy: str  # what the user can do after a refusal


def decide_gate(recipe: Recipe, evidence: RewardEvidence) -> GateDecision:
    """Check the evidence against the limits in `reward.gate`."""
    settings = recipe.reward.gate
    learned = recipe.reward.judge is None  # a reward model, and not a judge that the recipe names
    is_model = recipe.reward.judge is None or recipe.reward.judge.classifier is not None
    is_optimised = recipe.optimize.needs_reward and recipe.reward.kind != "pairwise"
    failures = gate_failures(evidence, settings, learned=learned, is_model=is_model and is_optimised)
    tested = bool(failures) or gate_tests_anything(evidence, settings, learned=learned)
    refused = bool(failures) and settings.enabled
    if refused:
        message = f"The gate refused {evidence.name}: {'; '.join(failures)}."
    elif failures:
        message = f"Gate: off. It would have refused {evidence.name}: {'; '.join(failures)}."
    elif tested:
        message = "Gate: passed."
    else:
        message = f"Gate: {evidence.name} is taken on trust, since there are no votes to measure it on."
    remedy = REMEDY if recipe.optimize.needs_reward else DPO_REMEDY
    return GateDecision(failures=failures, refused=refused, tested=tested, message=message, remedy=remedy)


def reward_report(
    setup: Setup, evidence: RewardEvidence, earlier: Sequence[RewardEvidence], best_of: Sequence[BestOf]
) -> Page:
    """The page on the round's reward. `earlier` is the evidence of the finished rounds."""
    decision = decide_gate(setup.recipe, evidence)
    notes = []
    if decision.failures and not decision.refused:
        notes.append("The gate is off, so it is used all the same.")
    earlier_gaps = {
        other.name: other.anchor_gaps for other in earlier if len(other.anchor_gaps) == len(evidence.anchor_gaps)
    }
    title = f"{setup.recipe.name}, round {setup.round}: the reward"
    failures = decision.failures if decision.tested else None
    return reward_page(evidence, title, failures=failures, notes=notes, earlier_anchors=earlier_gaps, best_of=best_of)
