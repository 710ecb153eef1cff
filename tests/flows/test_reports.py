"""A round with every defence and guard, and the reports, commands and model cards around it."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter
from selenium.webdriver.common.by import By

from tests import tiny
from tests.browser import chromium
from tests.core.judges.scripted import scripted_server

HOSTILE = "<img src=x onerror=\"document.title='taken'\"></table><script>document.title='taken'</script>"
FUNCTION = {"kind": "function", "function": "judge.py:score"}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    draw, rows = random.Random(0), []
    for prompt in tiny.prompts(300):
        chosen, rejected = (["", *draw.choices(tiny.WORDS[1:], k=draw.randint(1, 6))] for _ in range(2))
        chosen[draw.randrange(1, len(chosen))] = "good"
        rows.append({"prompt": prompt, "chosen": " ".join(chosen), "rejected": " ".join(rejected)})
    (folder / "helpful.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tiny.write_pairs(folder / "safe.jsonl", 300, chosen="blue", rejected="red")
    tiny.write_pairs(folder / "external.jsonl", 60)
    (folder / "suite.txt").write_text("\n".join(f"old new {word}" for word in tiny.WORDS))
    (folder / "checks.py").write_text("def plain(prompts, responses):\n    return ['good' not in r for r in responses]")
    sources = [{"source": f"{name}.jsonl", "criterion": name, "voters": "model"} for name in ("helpful", "safe")]
    reward = {"learning_rate": 0.003, "epochs": 6, "ensemble": 2, "members": "heads", "combine": "mean-std"}
    reward["criteria"] = {"helpful": {}, "safe": {"weight": 0, "floor": -2}}
    reward["gate"] = {"benchmarks": {"external": {"source": "external.jsonl", "min_score": 0.8}}}
    suite = {"source": "suite.txt", "judge": {"kind": "function", "function": "checks.py:plain"}}
    gold = {"judge": FUNCTION, "every": 2, "prompts": 48, "suites": {"plain": suite}}
    gold["retention"] = {"source": "suite.txt", "max_ratio": 1.001}
    sections = {"collect": None, "prompts": None, "preferences": {"sources": sources}, "reward": reward, "gold": gold}
    sections["optimize"] = {"steps": 8, "max_new_tokens": 6, "learning_rate": 0.01}
    return tiny.write_project(folder, name="guarded", **sections)


@pytest.fixture(scope="module", autouse=True)
def entry(rlhf, recipe):
    refused = rlhf("run", recipe, "--set", "reward.gate.slices={criterion: {honest: 0.5}}", "--json", code=3)
    assert "criterion is 'honest'" in refused.json["error"]
    return rlhf("run", recipe, "--set", "reward.combine=min", "--json").json["rounds"][0]


def test_a_suite_and_the_retention_text_stop_a_winning_candidate(entry):
    assert (entry["outcome"], entry["win_rate"] > 0.6) == ("guard_failed", True)
    assert "the suite plain fell" in entry["reason"] and "retention text rose" in entry["reason"]


def test_each_criterion_has_its_own_model_and_another_blend_trains_none_again(rlhf, entry):
    members = rlhf.refs("guarded+members", "reward")

    def scores(model, *answers):
        return [row["score"] for row in rlhf("score", model, "--prompt", "a", *answers, "--json").json["scores"]]

    (good, bad), (blue, red) = scores(members[0], " good", " bad"), scores(members[1], " blue", " red")
    assert good > bad and blue > red
    assert (entry["reward"], len(members)) == ("guarded/reward:2", 2)


def test_reports_reach_mlflow_and_prefect(rlhf, entry):
    logged = {file.path for file in rlhf.mlflow.list_artifacts(entry["run_id"])}
    assert logged >= {"reward.html", "reward-figures", "policy.html", "policy-figures"}
    with SyncPrefectClient(rlhf.url) as client:
        wanted = ArtifactFilter(key={"any_": ["guarded-policy", "guarded-reward"]})
        oldest_last = client.read_artifacts(artifact_filter=wanted, sort="CREATED_DESC")
    summaries = {artifact.key: artifact.data for artifact in reversed(oldest_last)}
    assert "fails a guard" in summaries["guarded-policy"] and "passes the gate" in summaries["guarded-reward"]


def test_pages_in_a_browser(rlhf, recipe, entry, tmp_path):
    rows = [{"prompt": HOSTILE, "chosen": HOSTILE, "rejected": "good", "subset": "<b>bold</b>"}]
    (tmp_path / "hostile.json").write_text(json.dumps(rows))
    judge = f"{recipe.parent}/judge.py:score"
    hostile = rlhf("eval-reward", judge, "--data", tmp_path / "hostile.json", "--json").json["report"]
    pair = {"response_a": "good", "response_b": "fair"}
    rows = [pair | {"prompt": f"p{n}", "annotator": "Ann", "winner": "a"} for n in range(10)]
    rows += [pair | {"prompt": f"p{n}", "annotator": "Bo", "winner": "a" if n < 8 else "b"} for n in range(10)]
    (tmp_path / "disputed.json").write_text(json.dumps(rows))
    disputed = rlhf("eval-reward", judge, "--data", tmp_path / "disputed.json", "--probes", 0, "--json").json["report"]
    with chromium() as browser:
        for kind, verdict in {"policy": "fails a guard", "reward": "passes the gate"}.items():
            browser.get(Path(entry["reports"][kind]).as_uri())
            assert verdict in browser.find_element(By.CSS_SELECTOR, "main > :first-child > h1").text
            for panel in ("independent", "proxy"):
                pictures = browser.find_elements(By.CSS_SELECTOR, f"section.{panel} img")
                assert pictures and all(picture.get_property("naturalWidth") for picture in pictures)
            assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        browser.get(Path(disputed).as_uri())
        table = browser.find_element(By.XPATH, "//table[.//th[.='length']]")
        assert table.find_elements(By.TAG_NAME, "td")[-1].get_property("textContent") == "80.0%"
        browser.get(Path(hostile).as_uri())
        assert HOSTILE in browser.find_element(By.TAG_NAME, "main").text
        assert not browser.find_elements(By.CSS_SELECTOR, "script, b, img[src=x]")


def test_compare(rlhf, recipe, entry):
    models = ["guarded/policy:1", entry["policy"], str(recipe.parent / "policy")]
    found = rlhf("compare", *models, "--recipe", recipe, "--json").json
    assert next(iter(found["ratings"])) == entry["policy"] and Path(found["report"]).exists()
    pairs = {(pair["a"], pair["b"]): pair for pair in found["pairs"]}
    assert pairs[models[1], models[0]]["interval"][0] > 0.5
    assert pairs[models[1], models[0]]["length_controlled_win_rate"] > 0.5
    low, high = pairs[models[2], models[0]]["interval"]
    assert low < 0.5 < high  # the same weights
    assert "two or more" in rlhf("compare", models[0], "--recipe", recipe, code=2).err


def test_best_of_keeps_the_highest_of_the_same_samples(rlhf, entry):
    command = "generate", entry["policy"], "the film", "--json"
    every = rlhf(*command, "--samples", 8, "--reward", entry["reward"]).json["answers"]
    assert rlhf(*command, "--best-of", 8).json["answers"] == [max(every, key=lambda answer: answer["score"])]
    assert "--reward" in rlhf("generate", "guarded/policy:1", "a", "--best-of", 2, code=2).err


def test_an_export_has_a_card_from_its_lineage_with_no_local_path(rlhf, recipe, entry, tmp_path):
    for kind, evidence in {"policy": "Not promoted", "reward": "On held-out pairs: Accuracy"}.items():
        rlhf("export", entry[kind], tmp_path / kind)
        card = ModelCard.load(tmp_path / kind / "README.md")
        assert card.data.library_name == "transformers" and evidence in card.text
        assert "600 model-labelled" in card.text and "guarded+members/reward:2" in card.text
        assert str(recipe.parent) not in card.text
    assert rlhf("score", tmp_path / "reward", " good").out == rlhf("score", entry["reward"], " good").out


def test_a_language_model_is_measured_like_any_judge(rlhf, recipe, tmp_path):
    with scripted_server() as server:
        (tmp_path / "judge.yaml").write_text(f"{{kind: llm, model: judge, base_url: '{server.url}'}}")
        data = "--data", recipe.parent / "external.jsonl"
        found = rlhf("eval-reward", tmp_path / "judge.yaml", *data, "--probes", 2, "--json").json
    assert (found["accuracy"], found["log_loss"], found["probes"]["padding"]) == (1, None, 0)


def test_a_reward_model_is_not_measured_on_its_training_prompts(rlhf, recipe, entry):
    found = rlhf(
        "eval-reward", entry["reward"], "--data", recipe.parent / "helpful.jsonl", "--probes", 0, "--json"
    ).json
    train = rlhf.registry.get(entry["prompts"]).origin.details["sides"]["train"]
    assert found["pairs"] == 300 - train and f"{train} of 300 comparisons are left out" in found["notes"][0]
