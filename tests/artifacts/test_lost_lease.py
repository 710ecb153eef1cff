"""A worker is cut off in the middle of a write, and another takes over and writes before it comes back."""

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from rlhf_core import RlhfError
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store import lease, outages


@pytest.mark.parametrize("request_is", ["retried", "late"])
def test_a_worker_that_lost_its_lease_overwrites_nothing(workspace, monkeypatch, request_is):
    name, client = f"lease-{request_is}", MlflowClient
    ledger, set_tag = Ledger(workspace, name), client.set_registered_model_tag
    monkeypatch.setattr(outages, "SECONDS_BETWEEN_TRIES", 0)

    def another_worker_writes():
        cut_off = lease._held.pop((workspace, name))
        with lease.exclusive(workspace, name):
            ledger.record(1, reason="the new worker's")
        lease._held[workspace, name] = cut_off

    def interrupted(self, model, key, value):
        if key.startswith("event."):
            monkeypatch.setattr(client, "set_registered_model_tag", set_tag)
            another_worker_writes()
            if request_is == "retried":
                raise MlflowException("API request to the-server failed with timeout exception")
        set_tag(self, model, key, value)

    with lease.exclusive(workspace, name):
        monkeypatch.setattr(client, "set_registered_model_tag", interrupted)
        if request_is == "retried":
            with pytest.raises(RlhfError, match="took over"):
                ledger.record(1, reason="the old worker's")
        else:
            ledger.record(1, reason="the old worker's")
    assert [entry.reason for entry in ledger.rounds()] == ["the new worker's"]
