import asyncio
from datetime import UTC, datetime

import pytest
from prefect.server.schemas.schedules import CronSchedule

from rlhf_core import InputError
from rlhf_core.recipe import load_recipe
from rlhf_pipeline.flows.servers.deployments import _schedule_of
from tests import tiny


def schedule_in(folder, zone):
    return _schedule_of(load_recipe(tiny.write_project(folder, schedule={"cron": "0 3 * * *", "timezone": zone})))


def test_a_schedule_fires_by_the_clock_of_its_timezone(tmp_path):
    schedule = CronSchedule(**schedule_in(tmp_path, "Europe/Oslo").model_dump())
    (firing,) = asyncio.run(schedule.get_dates(n=1, start=datetime(2027, 1, 1, tzinfo=UTC)))
    assert firing == datetime(2027, 1, 1, 2, tzinfo=UTC)
    with pytest.raises(InputError, match="timezone"):
        schedule_in(tmp_path, "Europe/Olso")
