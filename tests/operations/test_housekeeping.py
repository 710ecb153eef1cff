"""`sweep`, `promote`, `gc` and `init`."""

import pytest

from rlhf_core.recipe import load_recipe
from tests import tiny

OPTIMIZE = {"steps": 4, "max_new_tokens": 6, "learning_rate": 0.01, "checkpoint_every": 1}
OVER = "--over", "seed=0,1", "--over", "optimize.learning_rate=1e-9,0.01"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return tiny.write_project(tmp_path_factory.mktemp("project"), name="kept", optimize=OPTIMIZE)


@pytest.fixture(scope="module", autouse=True)
def swept(rlhf, recipe):
    rlhf("collect", recipe)
    return rlhf("sweep", recipe, *OVER, "--json").json


@pytest.fixture(scope="module", autouse=True)
def played(rlhf, recipe, swept):
    assert rlhf.refs("kept", "policy") == ["kept/policy:1"]
    return rlhf("run", recipe, "--json").json["rounds"][0]


def champion(rlhf):
    ref = rlhf.registry.get("kept/policy@champion").ref
    assert rlhf("status", "kept", "--json").json["recipes"][0]["champion"] == ref
    return ref


def test_a_sweep_shares_stages_and_reports_the_spread_over_seeds(rlhf, swept):
    runs, (idle, learning) = swept["runs"], swept["groups"]
    assert [run["outcome"] for run in runs] == ["not_better", "better"] * 2
    assert [run["reward"] for run in runs] == [f"kept+sweep/reward:{n}" for n in (1, 1, 2, 2)]
    assert runs[0]["preferences"] == "kept/preferences:1"  # the recipe's own
    assert rlhf.registry.get(runs[2]["preferences"]).origin.details["votes"] == 256  # and not both seeds'
    a, b = runs[1]["win_rate"], runs[3]["win_rate"]
    assert (learning["mean"], learning["deviation"]) == pytest.approx(((a + b) / 2, abs(a - b) / 2**0.5))
    assert idle["highest"] < learning["lowest"]


def test_sweeps_and_rounds_line_up_in_mlflow_and_use_other_test_prompts(rlhf, swept, played):
    trial, real = (rlhf.mlflow.get_run(entry["run_id"]) for entry in (swept["runs"][1], played))
    assert trial.info.experiment_id == real.info.experiment_id
    assert (trial.data.params, trial.data.metrics.keys()) == (real.data.params, real.data.metrics.keys())
    assert (
        rlhf.registry.get(swept["runs"][1]["policy"]).files.sha256 == rlhf.registry.get(played["policy"]).files.sha256
    )
    assert rlhf.mlflow.get_run(played["test_run_id"]).data.params["used.test_position"] != "0"


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("seed", "a.b=x,y"),
        ("name=a,b", "cannot be swept"),
        ("optimize.steps=1,0", "greater than 0"),
        ("sed=1", "'seed'"),
    ],
)
def test_a_bad_sweep_runs_nothing(rlhf, recipe, over, message):
    refusal = rlhf("sweep", recipe, "--over", over, code=2).err
    assert message in refusal and "Round" not in refusal


def test_promote_rolls_back_and_forward_and_is_recorded(rlhf, swept, played):
    assert champion(rlhf) == played["policy"]
    assert "Round 1 promoted it" in rlhf.mlflow.get_registered_model("kept.policy").description
    assert rlhf("promote", "kept/policy:1", "--reason", "Too cheerful.", "--json").json["previous"] == played["policy"]
    assert champion(rlhf) == "kept/policy:1" and "Too cheerful." in rlhf("status", "kept").out
    rlhf("promote", swept["runs"][3]["policy"])
    assert champion(rlhf) == "kept/policy:3"
    assert "model votes 256" in rlhf("lineage", "kept/policy@champion").out
    assert "already" in rlhf("promote", "kept/policy:3").out
    assert "policy version is needed" in rlhf("promote", "kept/reward:1", code=2).err
    assert len(rlhf("status", "kept", "--json").json["recipes"][0]["promotions"]) == 2


def test_gc_lists_first_and_keeps_what_versions_need(rlhf, played):
    (left := rlhf.workspace.work("kept") / "optimize" / ("0" * 16) / "state.safetensors").parent.mkdir(parents=True)
    left.write_bytes(bytes(1000))
    models = rlhf.mlflow.get_run(rlhf.registry.get(played["policy"]).origin.run_id).outputs.model_outputs
    mine = rlhf.mlflow.get_logged_model(next(model.model_id for model in models if model.step == 1))
    rlhf.mlflow.create_registered_model("my-own")
    rlhf.mlflow.create_model_version("my-own", mine.artifact_location)

    def size():
        return sum(path.stat().st_size for path in rlhf.workspace.artifacts.rglob("*") if path.is_file())

    before, listed = size(), rlhf("gc", "kept", "--json").json
    assert (len(listed["items"]), size(), left.exists()) == (5 * 3 - 1 + 1, before, True)
    assert rlhf("gc", "kept", "--yes", "--json").json["items"] == listed["items"]
    assert (before - size(), left.exists()) == (listed["bytes"] - 1000, False)
    for name in ("kept", "kept+sweep"):
        versions = [version for kind in ("policy", "reward") for version in rlhf.registry.versions(name, kind)]
        assert all(rlhf.registry.fetch(version) for version in versions)
    assert rlhf.mlflow.list_logged_model_artifacts(mine.model_id)
    assert "nothing to remove" in rlhf("gc", "kept").out


def test_init_writes_a_recipe_that_loads_with_its_comments_taken_up(rlhf, tmp_path):
    votes, path = tiny.write_pairs(tmp_path / "my: #votes.jsonl", 2), tmp_path / "recipe.yaml"
    rlhf("init", path, "--name", "007", "--preferences", votes)
    assert (load_recipe(path).name, load_recipe(path).preferences.sources[0].source) == ("007", str(votes))
    assert "exists" in rlhf("init", path, code=2).err
    for comment in ("# prompts:", "# collect:", "#   ", "# gate:", "# schedule:"):
        path.write_text(path.read_text().replace(comment, comment[2:]))
    assert load_recipe(path).schedule.cron and load_recipe(path).collect.judge.kind == "human"
