import asyncio
from datetime import UTC, datetime

import pytest
from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.runner import Runner
from prefect.server.schemas.schedules import CronSchedule

from rlhf_core import InputError
from rlhf_core.recipe import load_recipe
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.launch import client_of
from rlhf_pipeline.flows.servers.deployments import _schedule_of, deploy, recipes_to_serve
from tests import tiny


def schedule_in(folder, zone):
    return _schedule_of(load_recipe(tiny.write_project(folder, schedule={"cron": "0 3 * * *", "timezone": zone})))


def test_a_schedule_fires_by_the_clock_of_its_timezone(tmp_path):
    schedule = CronSchedule(**schedule_in(tmp_path, "Europe/Oslo").model_dump())
    (firing,) = asyncio.run(schedule.get_dates(n=1, start=datetime(2027, 1, 1, tzinfo=UTC)))
    assert firing == datetime(2027, 1, 1, 2, tzinfo=UTC)
    with pytest.raises(InputError, match="timezone"):
        schedule_in(tmp_path, "Europe/Olso")


def test_set_replaces_only_its_own_keys_and_reaches_a_firing_that_was_missed(tmp_path, prefect_url):
    recipe = str(tiny.write_project(tmp_path, name="restarted"))
    workspace = Workspace(tmp_path)

    def start(named, *overrides):
        return asyncio.run(deploy(Runner(), recipes_to_serve(workspace, named, overrides)))["restarted"]

    with client_of(prefect_url), get_client(sync_client=True) as client:
        loop = start([recipe], "seed=1")
        edited = {"recipe": recipe, "overrides": ["seed=2", "gold.prompts=8"], "changes": {"steps": 3, "beta": 0.5}}
        client.update_deployment(loop, DeploymentUpdate(parameters=edited))
        start([])
        assert client.read_deployment(loop).parameters == edited

        missed = client.create_flow_run_from_deployment(loop, tags=["auto-scheduled"])
        by_hand = client.create_flow_run_from_deployment(loop)
        start([recipe], "optimize.steps=5", "seed=4")
        overrides = ["gold.prompts=8", "optimize.steps=5", "seed=4"]
        expected = {"recipe": recipe, "overrides": overrides, "changes": {"beta": 0.5}}
        assert client.read_deployment(loop).parameters == client.read_flow_run(missed.id).parameters == expected
        assert client.read_flow_run(by_hand.id).parameters == edited
