from tests import tiny
from tests.servers import serving


def test_a_round_on_an_mlflow_server_is_seen_from_another_workspace(rlhf, tmp_path, monkeypatch):
    recipe, lean = tiny.write_project(tmp_path, name="served"), {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(
        tmp_path, "mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///served.db", **lean
    ) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        result = rlhf("run", recipe, "--workspace", tmp_path / "first", "--json").json
        elsewhere = "--workspace", tmp_path / "second", "--json"
        assert rlhf("status", *elsewhere).json["recipes"][0]["rounds"] == result["rounds"]
        assert rlhf("export", "served/policy@champion", tmp_path / "out", *elsewhere).json["ref"] == "served/policy:2"
        assert "There is no" in rlhf("lineage", "served/policy:9", *elsewhere, code=2).err
    assert (tmp_path / "out/model.safetensors").exists()
    assert not (tmp_path / "first/mlflow.db").exists()
