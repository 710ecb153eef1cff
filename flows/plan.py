"""`rlhf plan` on a workspace. It is no flow, since it stores nothing and needs no server."""

from rlhf_core.checks.compatibility import require_workable
from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison
from rlhf_core.distributed.remote_code import remote_code
from rlhf_core.planning.plan import Plan, PlanInput, make_plan
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.setup import Setup
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.catalog import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.data import imported_by_hand, load_comparisons, load_demonstrations
from rlhf_pipeline.artifacts.versions.registry import Registry


def plan_recipe(workspace: Workspace, recipe: Recipe, *, elsewhere: bool = False) -> Plan:
    """Check a recipe, estimate its memory and time, and count its judges' work. See `make_plan` for `elsewhere`."""
    registry = Registry(workspace)
    catalog = WorkspaceCatalog(registry)
    if recipe.reward.kind != "pairwise":  # such a recipe is for `rlhf train-reward` alone, which the plan notes
        require_workable(catalog, recipe)
    with remote_code(trusted=recipe.trust_remote_code):
        return make_plan(Setup(recipe, catalog=catalog), _read_data(registry, recipe), elsewhere=elsewhere)


def _read_data(registry: Registry, recipe: Recipe) -> PlanInput:
    """Read the recipe's votes and demonstrations, from files and from the store."""
    comparisons: list[Comparison] = []
    for source in recipe.preferences.sources:
        if is_reference(source.source):
            comparisons += load_comparisons(registry, source.source)
        else:
            comparisons += read_preferences(source).records
    for ref in imported_by_hand(registry, recipe.name):
        comparisons += load_comparisons(registry, ref)

    demonstrations: list[AnsweredPrompt] = []
    for answers in recipe.sft.sources if recipe.sft else ():
        if is_reference(answers.source):
            demonstrations += load_demonstrations(registry, answers.source)
        else:
            demonstrations += read_demonstrations(answers).records

    has_finished_a_round = bool(Ledger(registry.workspace, recipe.name).finished())
    first_round_only = recipe.rounds == 1 and not recipe.schedule and not has_finished_a_round
    return PlanInput(comparisons, demonstrations, first_round_only)
