"""Deployments that earlier commits registered stay on users' Prefect servers, and must still start their flows.

`deployments-COMMIT.json` holds what that commit registered for each flow.
"""

import json
from pathlib import Path

import pytest
from prefect.flows import load_flow_from_entrypoint

RELEASED = {
    commit: json.loads(Path(__file__).with_name(f"deployments-{commit}.json").read_text())
    for commit in ("b3a1051", "c92807a")
}


@pytest.mark.parametrize(("commit", "name"), [(commit, name) for commit in RELEASED for name in RELEASED[commit]])
def test_its_entry_point_loads_the_flow_which_takes_the_same_parameters(commit, name):
    released = RELEASED[commit][name]
    flow = load_flow_from_entrypoint(released["entrypoint"])
    assert flow.name == name
    assert flow.parameters.required == released["required"]
    defaults = {key: flow.parameters.properties[key]["default"] for key in released["defaults"]}
    assert defaults == released["defaults"]
