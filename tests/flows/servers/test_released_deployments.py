"""Deployments that the first release registered stay on users' Prefect servers, and must still start their flows.

`deployments-b3a1051.json` holds what that commit registered for each flow.
"""

import json
from pathlib import Path

import pytest
from prefect.flows import load_flow_from_entrypoint

RELEASED = json.loads(Path(__file__).with_name("deployments-b3a1051.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_its_entry_point_loads_the_flow_which_takes_the_same_parameters(name):
    released = RELEASED[name]
    flow = load_flow_from_entrypoint(released["entrypoint"])
    assert flow.name == name
    assert flow.parameters.required == released["required"]
    defaults = {key: flow.parameters.properties[key]["default"] for key in released["defaults"]}
    assert defaults == released["defaults"]
