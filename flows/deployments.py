"""Every flow as a deployment, with the schedules that people gave it kept."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from rlhf_core.atomic import atomic_path
from rlhf_core.errors import InputError, require_format
from rlhf_core.recipe import Recipe
from rlhf_core.settings import describe_errors
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows import flows
from rlhf_pipeline.flows.recipes import BUNDLED, find_recipe

FORMAT = 1
FROM_THE_RECIPE = "from-the-recipe"  # that schedule's slug
FOR_EACH_RECIPE = flows.iterate, flows.one_round, flows.collect, flows.train_reward, flows.optimize, flows.sweep
Rule = CronSchedule | IntervalSchedule


def _read(recipes: Sequence[str]) -> dict[str, Recipe]:
    """By a path that holds in any folder, or by their bundled name."""
    found = {str(Path(r).expanduser().resolve()) if Path(r).expanduser().is_file() else r: None for r in recipes}
    loaded = {place: find_recipe(place) for place in found}
    names = [recipe.name for recipe in loaded.values()]
    for recipe in loaded.values():
        _rule(recipe)
        if names.count(recipe.name) > 1:
            raise InputError(f"Two recipes are called '{recipe.name}'. Give one another `name`.")
    return loaded


def recipes_to_serve(workspace: Workspace, named: Sequence[str]) -> dict[str, Recipe]:
    """Those named, else the last that were. They are noted relative to the workspace, so a project can move whole."""
    record = workspace.root / "served.json"
    if named:
        recipes = _read(named)
        places = [own if own in BUNDLED else f"./{os.path.relpath(own, workspace.root)}" for own in recipes]
        with atomic_path(record) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "recipes": places}) + "\n")
        return recipes
    if not record.exists():
        return _read(["demo"])
    stored = json.loads(record.read_text())
    require_format(stored["format"], FORMAT, str(record))
    return _read([own if own in BUNDLED else str((workspace.root / own).resolve()) for own in stored["recipes"]])


def _rule(recipe: Recipe) -> Rule | None:
    if (own := recipe.schedule) is None:
        return None
    try:
        if own.every:
            return IntervalSchedule(interval=timedelta(seconds=own.every))
        return CronSchedule(cron=own.cron, timezone=own.timezone)
    except ValidationError as error:
        raise InputError(f"The `schedule` of '{recipe.name}': {describe_errors(error)}") from None


async def deploy(runner: Runner, recipes: dict[str, Recipe]) -> dict[str, UUID]:
    """Returns the deployment of each recipe's whole loop."""
    loops = {}
    for place, recipe in recipes.items():
        added = [await _add(runner, own, recipe.name, {"recipe": place}) for own in FOR_EACH_RECIPE]
        for own in [flows.sft] * bool(recipe.sft) + [flows.revise] * bool(recipe.revise):
            await _add(runner, own, recipe.name, {"recipe": place})
        models = [f"{recipe.name}/policy:1", f"{recipe.name}/policy@latest"]
        await _add(runner, flows.compare, recipe.name, {"recipe": place, "models": models})
        await _add(runner, flows.eval_reward, recipe.name, {"model": f"{recipe.name}/reward@latest"})
        await _add(runner, flows.promote, recipe.name, {})
        await _schedule(added[FOR_EACH_RECIPE.index(flows.one_round)], _rule(recipe))
        loops[recipe.name] = added[0]
    return loops


async def _add(runner: Runner, flow: Flow[..., Any], name: str, parameters: dict[str, Any]) -> UUID:
    """An update that names no schedules deletes them, so they are read and passed back."""
    options: dict[str, Any] = {"parameters": parameters, "entrypoint_type": EntrypointType.MODULE_PATH}
    async with get_client() as client:
        with suppress(ObjectNotFound):
            before = await client.read_deployment_by_name(f"{flow.name}/{name}")
            options |= {"schedules": [_as_new(own) for own in before.schedules] or None, "paused": before.paused}
    deployment = RunnerDeployment.from_flow(flow, name, **options)
    deployment._parameter_openapi_schema.properties.pop("workspace")  # it is always the one that is served
    return await runner.aadd_deployment(deployment)


def _as_new(own: DeploymentSchedule) -> DeploymentScheduleCreate:
    kept = {key: getattr(own, key) for key in ("schedule", "active", "max_scheduled_runs", "parameters", "slug")}
    return DeploymentScheduleCreate(**kept)


async def _schedule(deployment: UUID, rule: Rule | None) -> None:
    """One that has not changed is left alone, so that it stays paused if it was, and an interval keeps its beat."""
    async with get_client() as client:
        for own in await client.read_deployment_schedules(deployment):
            if own.slug == FROM_THE_RECIPE:
                if _essence(own.schedule) == _essence(rule):
                    return
                await client.delete_deployment_schedule(deployment, own.id)
        if rule:
            new = DeploymentScheduleCreate(schedule=rule, slug=FROM_THE_RECIPE)
            path = {"id": deployment}
            await client.request(
                "POST", "/deployments/{id}/schedules", path_params=path, json=[new.model_dump(mode="json")]
            )


def _essence(rule: Any) -> object:
    return rule.interval if isinstance(rule, IntervalSchedule) else rule
