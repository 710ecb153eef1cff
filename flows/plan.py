"""`rlhf plan` on a workspace. It is no flow, since it stores nothing and needs no server."""

from rlhf_core.models.source import remote_code
from rlhf_core.recipe import Recipe
from rlhf_core.stages.compatibility import require_workable
from rlhf_core.stages.plan import Plan, make_plan
from rlhf_core.stages.setup import Setup
from rlhf_pipeline.artifacts.catalog import WorkspaceCatalog
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.stages.outside_rounds import plan_input
from rlhf_pipeline.artifacts.workspace import Workspace


def plan_recipe(workspace: Workspace, recipe: Recipe, *, elsewhere: bool = False) -> Plan:
    """Check a recipe, estimate its memory and time, and count its judges' work. See `make_plan` for `elsewhere`."""
    registry = Registry(workspace)
    catalog = WorkspaceCatalog(registry)
    if recipe.reward.kind != "pairwise":  # such a recipe is for `rlhf train-reward` alone, which the plan notes
        require_workable(catalog, recipe)
    with remote_code(trusted=recipe.trust_remote_code):
        return make_plan(Setup(recipe, catalog=catalog), plan_input(registry, recipe), elsewhere=elsewhere)
