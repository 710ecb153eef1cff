"""`rlhf plan` on a workspace. It is no flow, since it stores nothing and needs no server."""

from rlhf_core.checks.compatibility import require_workable
from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison
from rlhf_core.distributed.settings import remote_code
from rlhf_core.planning.plan import Plan, make_plan
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.setup import Setup
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.data import imported_by_hand, load_comparisons, load_demonstrations
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.sources import recipe_in_workspace, temporary_copier


def plan_recipe(workspace: Workspace, recipe: Recipe, *, elsewhere: bool = False) -> Plan:
    """Check a recipe, estimate its memory and time, and count its judges' work. See `make_plan` for `elsewhere`."""
    with temporary_copier(workspace) as copy:
        return _plan(workspace, recipe_in_workspace(workspace, recipe, copy), elsewhere=elsewhere)


def _plan(workspace: Workspace, recipe: Recipe, *, elsewhere: bool) -> Plan:
    registry = Registry(workspace)
    catalog = WorkspaceCatalog(registry)
    if recipe.reward.kind != "pairwise":  # such a recipe is for `rlhf train-reward` alone, which the plan notes
        require_workable(catalog, recipe)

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

    has_finished_a_round = bool(Ledger(workspace, recipe.name).finished())
    first_round_only = recipe.rounds == 1 and not recipe.schedule and not has_finished_a_round
    with remote_code(trusted=recipe.trust_remote_code):
        setup = Setup(recipe, catalog=catalog)
        return make_plan(setup, comparisons, demonstrations, first_round_only=first_round_only, elsewhere=elsewhere)
