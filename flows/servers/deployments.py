"""Registering the flows as Prefect deployments for `rlhf up`, while keeping the schedules that people have added."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from rlhf_core.errors import InputError, require_format
from rlhf_core.recipe import Recipe
from rlhf_core.recipe.overrides import with_secrets_set_aside
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.settings import describe_errors
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows import flows
from rlhf_pipeline.flows.forms import with_overrides
from rlhf_pipeline.flows.recipes import BUNDLED, find_recipe

FORMAT = 2
RECIPE_SCHEDULE_SLUG = "from-the-recipe"  # tells the recipe's `schedule` from those added in the UI
Schedule = CronSchedule | IntervalSchedule


@dataclass(frozen=True)
class Served:
    """The recipes that `rlhf up` deploys."""

    recipes: dict[str, Recipe]  # by absolute path or bundled name
    overrides: Sequence[str]  # they apply to each
    are_new: bool = False  # whether the overrides were given now, and not remembered from the last time


def recipes_to_serve(workspace: Workspace, named: Sequence[str], overrides: Sequence[str] = ()) -> Served:
    """Load the recipes that are named or, if none is, those that were served last, or else `demo`.

    The workspace notes the paths relative to itself, so that a project's folder can be moved whole.
    """
    record = workspace.root / "served.json"
    if named:
        recipes = _load_recipes(named, overrides)  # first, since a judge's class may declare a setting secret
        overrides = with_secrets_set_aside(overrides)
        sources = [
            source if source in BUNDLED else f"./{os.path.relpath(source, workspace.root)}" for source in recipes
        ]
        with atomic_path(record) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "recipes": sources, "overrides": list(overrides)}) + "\n")
        return Served(recipes, overrides, are_new=True)

    if overrides:
        raise InputError("Name the recipes that `--set` applies to.")
    if not record.exists():
        return Served(_load_recipes(["demo"], ()), ())
    stored = json.loads(record.read_text())
    require_format(stored["format"], FORMAT, str(record))
    sources = [
        source if source in BUNDLED else str((workspace.root / source).resolve()) for source in stored["recipes"]
    ]
    overrides = stored.get("overrides", ())
    return Served(_load_recipes(sources, overrides), overrides)


def _load_recipes(sources: Sequence[str], overrides: Sequence[str]) -> dict[str, Recipe]:
    """Load recipes, keyed by absolute path or bundled name. Raise if two share a name or a schedule is invalid."""
    recipes = {}
    for source in sources:
        path = Path(source).expanduser()
        key = str(path.resolve()) if path.is_file() else source
        recipes[key] = find_recipe(key, overrides)

    names = [recipe.name for recipe in recipes.values()]
    for recipe in recipes.values():
        _schedule_of(recipe)  # so that a bad schedule is reported before the servers start
        if names.count(recipe.name) > 1:
            raise InputError(f"Two recipes are called '{recipe.name}'. Give one another `name`.")
    return recipes


def _schedule_of(recipe: Recipe) -> Schedule | None:
    """Return the recipe's `schedule` in Prefect's form, if it has one."""
    settings = recipe.schedule
    if settings is None:
        return None
    try:
        if settings.every:
            return IntervalSchedule(interval=timedelta(seconds=settings.every))
        return CronSchedule(cron=settings.cron, timezone=settings.timezone)
    except ValidationError as error:
        raise InputError(f"The `schedule` of '{recipe.name}': {describe_errors(error)}") from None


async def deploy(runner: Runner, served: Served) -> dict[str, UUID]:
    """Deploy every flow for every recipe. Return, by recipe name, the id of the deployment that runs the whole loop."""
    loop_ids = {}
    for source, recipe in served.recipes.items():
        loop_ids[recipe.name] = await _deploy_recipe(runner, recipe, source, served)
    return loop_ids


async def _deploy_recipe(runner: Runner, recipe: Recipe, source: str, served: Served) -> UUID:
    """Deploy each flow that applies to a recipe, under the recipe's name. Return the whole loop's deployment id."""
    name = recipe.name

    async def deploy_with_recipe(flow: Flow[..., Any], **defaults: Any) -> UUID:
        if served.overrides:
            defaults["overrides"] = list(served.overrides)
        new_overrides = served.overrides if served.are_new else ()
        return await _deploy_flow(runner, flow, name, {"recipe": source}, defaults, new_overrides)

    loop_id = await deploy_with_recipe(flows.iterate)
    round_id = await deploy_with_recipe(flows.one_round)

    other_flows: list[Flow[..., Any]] = [flows.collect, flows.train_reward, flows.optimize, flows.sweep]
    if recipe.sft:
        other_flows.append(flows.sft)
    if recipe.revise:
        other_flows.append(flows.revise)
    for flow in other_flows:
        await deploy_with_recipe(flow)

    await deploy_with_recipe(flows.compare, models=[f"{name}/policy:1", f"{name}/policy@latest"])
    await _deploy_flow(runner, flows.eval_reward, name, {}, defaults={"model": f"{name}/reward@latest"})
    await _deploy_flow(runner, flows.promote, name, {}, {})
    if recipe.approval:
        await _deploy_flow(runner, flows.review, name, {"name": name}, {})
    await _set_recipe_schedule(round_id, _schedule_of(recipe))
    return loop_id


async def _deploy_flow(
    runner: Runner,
    flow: Flow[..., Any],
    name: str,
    given: dict[str, Any],
    defaults: dict[str, Any],
    new_overrides: Sequence[str] = (),
) -> UUID:
    """Create or update one deployment, and return its id.

    Its saved parameters prevail over `defaults`, and stay unless they are `given` or `new_overrides` has their key.
    """
    options: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH}
    parameters = defaults | given
    # An update that names no schedules deletes them, so the existing ones are read and passed back.
    async with get_client() as client:
        with suppress(ObjectNotFound):
            existing = await client.read_deployment_by_name(f"{flow.name}/{name}")
            options["schedules"] = [_copy_schedule(schedule) for schedule in existing.schedules] or None
            options["paused"] = existing.paused
            parameters = with_overrides(defaults | existing.parameters, new_overrides) | given
            await _update_missed_firings(client, existing, parameters)
    deployment = RunnerDeployment.from_flow(flow, name, parameters=parameters, **options)
    # The form does not ask for a workspace: runs always use the one that is being served.
    deployment._parameter_openapi_schema.properties.pop("workspace")
    return await runner.aadd_deployment(deployment)


async def _update_missed_firings(
    client: PrefectClient, deployment: DeploymentResponse, parameters: dict[str, Any]
) -> None:
    """Give the runs that its schedules have queued today's parameters. Each holds a copy from when it was queued."""
    own_parameters = {schedule.id: schedule.parameters for schedule in deployment.schedules}
    queued = {"deployment_id": {"any_": [deployment.id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    by_schedule = FlowRunFilter.model_validate(queued | {"tags": {"all_": ["auto-scheduled"]}})
    offset = 0
    while runs := await client.read_flow_runs(flow_run_filter=by_schedule, sort=FlowRunSort.ID_DESC, offset=offset):
        offset += len(runs)
        for run in runs:
            schedule_id = run.created_by.id if run.created_by else None
            current = parameters | (own_parameters.get(schedule_id, {}) if schedule_id else {})
            if run.parameters != current:
                await client.update_flow_run(run.id, parameters=current)


def _copy_schedule(existing: DeploymentSchedule) -> DeploymentScheduleCreate:
    """Return the request that would create an existing schedule again."""
    fields = ("schedule", "active", "max_scheduled_runs", "parameters", "slug")
    return DeploymentScheduleCreate(**{field: getattr(existing, field) for field in fields})


async def _set_recipe_schedule(deployment_id: UUID, schedule: Schedule | None) -> None:
    """Add, replace or remove the one schedule of a deployment that comes from its recipe.

    One that has not changed is left alone, so that it stays paused if it was, and an interval does not start again.
    """
    async with get_client() as client:
        for existing in await client.read_deployment_schedules(deployment_id):
            if existing.slug == RECIPE_SCHEDULE_SLUG:
                if _is_same_schedule(existing.schedule, schedule):
                    return
                await client.delete_deployment_schedule(deployment_id, existing.id)
        if schedule:
            request = DeploymentScheduleCreate(schedule=schedule, slug=RECIPE_SCHEDULE_SLUG)
            await client.request(
                "POST",
                "/deployments/{id}/schedules",
                path_params={"id": deployment_id},
                json=[request.model_dump(mode="json")],
            )


def _is_same_schedule(first: object, second: object) -> bool:
    # An interval schedule also holds the time at which it was made, which must not count.
    if isinstance(first, IntervalSchedule) and isinstance(second, IntervalSchedule):
        return first.interval == second.interval
    return first == second
