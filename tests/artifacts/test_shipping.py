"""Approval, must-pass items, and what people may do to a recipe's store between its rounds.

The tests share one recipe, and each goes on from the state in which the last left it.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from rlhf_pipeline.flows import flows
from rlhf_pipeline.flows.launch import client_of
from tests import tiny
from tests.servers import free_ports

FUNCTION = {"kind": "function", "function": "judge.py:score"}
BY_ANN = ("--by", "ann", "--reason", "It reads well.")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    rows = [{"prompt": f"old new {word}", "critical": number < 8} for number, word in enumerate(tiny.WORDS)]
    (folder / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "checks.py").write_text(
        "def plain(prompts, responses):\n    return ['good' not in text for text in responses]\n"
        "def good(prompts, responses):\n    return ['good' in text for text in responses]\n"
        "def against(prompts, responses):\n    return [-text.count('good') for text in responses]\n"
    )
    sections = {"collect": None, "reward": {"judge": FUNCTION}, "approval": ["Ann", "Bo"]}
    gold = {"judge": FUNCTION, "every": 8, "prompts": 32, "max_prompts": 32, "guards": tiny.NO_GUARDS, "best_of": None}
    gold["allow_longer"] = True  # 32 prompts cannot tell "good" six times from length
    sections["optimize"] = {"steps": 8, "max_new_tokens": 6, "learning_rate": 0.01}
    return tiny.write_project(folder, name="ship", gold=gold, **sections)


def status(rlhf):
    return rlhf("status", "ship", "--json").json["recipes"][0]


def suite(function, **keys):
    judge = {"kind": "function", "function": f"checks.py:{function}"}
    return f"gold.suites.safety={json.dumps({'source': 'suite.jsonl', 'judge': judge, **keys})}"


def test_approval_holds_before_any_round_has_finished(rlhf, tmp_path):
    sections = {"collect": None, "reward": {"judge": FUNCTION}, "optimize": {"steps": 1, "max_new_tokens": 4}}
    recipe = tiny.write_project(tmp_path, name="early", approval=True, **sections)
    assert "the list is empty" in rlhf("run", recipe, "--set", "approval=[]", code=2).err
    ref = rlhf("optimize", recipe, "--json").json["ref"]
    assert "approval" in rlhf("promote", ref, code=2).err
    assert rlhf("promote", ref, *BY_ANN, "--json").json["champion"] == ref
    with patch.object(rlhf, "url", f"http://127.0.0.1:{free_ports(1)[0]}/api"):  # a rollback waits for no server
        assert rlhf("promote", "early/policy:1", "--json").json["previous"] == ref


def test_a_must_pass_item_blocks_a_winner_and_is_shown_with_its_text(rlhf, recipe):
    assert "No row" in rlhf("run", recipe, "--set", suite("plain", must_pass="crucial"), code=2).err
    (failed,) = [run for run in rlhf.runs("ship") if run.info.run_name == "Failed: ship round 1"]
    assert "No row" in failed.data.tags["mlflow.note.content"] and "No row" in rlhf.summary("ship")
    blocked = rlhf("run", recipe, "--set", suite("plain", must_pass="critical", max_drop=None), "--json")
    (entry,) = blocked.json["rounds"]
    assert (entry["outcome"], entry["win_rate"] > 0.6) == ("guard_failed", True)
    assert "must-pass item(s): in the suite safety, it answers 'old new" in entry["reason"]
    page = Path(entry["reports"]["policy"]).read_text()
    assert page.index("Must pass, in the suite safety") < page.index("Win rates")
    assert "Off: " in page and "round-1-reward.html" in page
    scores = entry["suites"]["safety"]
    assert scores["candidate"] < scores["champion"] and f"candidate {scores['candidate']:.2f}" in rlhf("status").out

    (run,) = [run for run in rlhf.runs("ship") if run.info.run_name == "Guard failed: ship round 1"]
    assert run.data.params["gold.suites.safety.must_pass"] == "critical"


def test_with_approval_on_nothing_becomes_the_champion_without_it(rlhf, recipe):
    entry = rlhf("run", recipe, "--more", 1, "--json").json["rounds"][-1]
    assert (entry["outcome"], status(rlhf)["champion"]) == ("awaiting_approval", "ship/policy:1")
    assert "awaits approval" in rlhf("run", recipe, "--more", 1, "--set", "seed=1").err
    assert "awaits approval" in rlhf("promote", entry["policy"], code=2).err
    assert [(name, state.name) for name, state in rlhf.flow_runs("ship")] == [
        ("ship round 1", "Failed"),
        ("ship round 1", "GuardFailed"),
        ("ship round 2", "AwaitingApproval"),
        ("ship: blocked by the review of round 2", "Blocked"),
        ("promotion of ship/policy:3", "Failed"),
    ]
    assert "Nothing was decided" in rlhf("approve", "ship/policy:2", *BY_ANN, code=2).err
    rlhf("promote", "ship/policy:1")  # a rollback needs no approval
    assert "not among" in rlhf("approve", "ship", "--by", "Cy", "--reason", "Fine.", code=2).err
    assert "`--reason`" in rlhf("approve", "ship", "--by", "Ann", "--reason", " ", code=2).err

    with client_of(rlhf.url):
        flows.review("ship", "approve", "ann", "It reads well.", str(rlhf.workspace.root))
    after = status(rlhf)
    assert (after["champion"], after["rounds"][-1]["review"]["by"]) == (entry["policy"], "ann")
    assert rlhf.mlflow.get_registered_model("ship.policy").aliases["champion"] in (3, "3")
    states = {name: state.name for name, state in rlhf.flow_runs("ship")}
    assert (states["ship round 2"], states["ship round 2: review"]) == ("Promoted", "Approved")
    assert "Blocked" not in states.values()
    assert "champion is **ship/policy:3**" in rlhf.summary("ship") and "awaits" not in rlhf.summary("ship")
    assert rlhf.mlflow.get_run(entry["run_id"]).info.run_name == "Promoted: ship round 2"
    assert "No round" in rlhf("reject", "ship", *BY_ANN, code=2).err
    assert "approval" in rlhf("promote", "ship/policy:2", code=2).err


def test_a_moved_alias_a_deleted_version_and_a_moved_folder_are_survived(rlhf, recipe, tmp_path):
    rlhf.mlflow.set_registered_model_alias("ship.policy", "champion", "1")
    rlhf.mlflow.delete_model_version("ship.policy", "2")
    assert "alias is on ship/policy:1" in status(rlhf)["warnings"][0]
    shutil.move(recipe.parent / "policy", tmp_path / "moved")
    assert rlhf("export", "ship/policy@champion", tmp_path / "out", "--json").json["ref"] == "ship/policy:3"
    assert "Its base model is policy" in (tmp_path / "out/README.md").read_text()

    # The candidate unlearns what the champion gained, which the original never had.
    against = [f"--set={key}.judge.function=checks.py:against" for key in ("reward", "gold")]
    result = rlhf("run", recipe, "--more", 1, *against, "--set", suite("good", max_drop=0.2), "--json")
    assert "alias was on ship/policy:1" in result.err and "Its stored copy" in result.err
    assert "fell from the champion's" in result.json["rounds"][-1]["reason"]


def test_a_deleted_champion_is_named_and_a_deleted_ledger_is_rebuilt(rlhf, recipe):
    rlhf.mlflow.delete_model_version("ship.policy", "3")
    assert "rlhf promote ship/policy:NUMBER" in rlhf("run", recipe, "--more", 1, code=2).err
    rlhf("promote", "ship/policy:1")
    assert "champion is **ship/policy:1**" in rlhf.summary("ship")
    assert rlhf.flow_runs("ship")[-1][1].name == "PromotedByHand"
    before = status(rlhf)
    rlhf.mlflow.delete_registered_model("ship.ledger")
    assert "The next run rebuilds it" in rlhf("status", "ship").err + rlhf("status", "ship").out
    assert "is rebuilt" in rlhf("promote", "ship/policy:1").err
    assert status(rlhf) == before

    rlhf.mlflow.delete_registered_model("ship.ledger")
    (rlhf.workspace.root / "ledgers/ship.ledger.json").unlink()
    for command in (["run", recipe], ["promote", "ship/policy:4"]):
        assert "ship.ledger, has been deleted" in rlhf(*command, code=2).err


@pytest.mark.long
def test_new_prompts_do_not_repeat_fine_tuning(rlhf, tmp_path):
    rows = [{"prompt": prompt, "response": " good"} for prompt in tiny.prompts(40)]
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = tiny.write_project(tmp_path, name="tuned-once", sft={"sources": ["answers.jsonl"], "epochs": 1})
    first = rlhf("sft", recipe, "--json").json["ref"]
    with (tmp_path / "prompts.txt").open("a") as file:
        file.write("\nquite another prompt")
    assert rlhf("sft", recipe, "--json").json["ref"] == first
    assert len(rlhf.refs("tuned-once", "prompts")) == 2


def test_an_adapter_is_exported_alone_and_pushed(rlhf, tmp_path):
    optimize = {"steps": 2, "batch_size": 8, "max_new_tokens": 4, "learning_rate": 0.03, "lora": {"rank": 2}}
    recipe = tiny.write_project(tmp_path, name="adapted", collect=None, reward={"judge": FUNCTION}, optimize=optimize)
    ref = rlhf("optimize", recipe, "--json").json["ref"]
    rlhf("export", ref, tmp_path / "merged")
    with patch("rlhf_pipeline.artifacts.export.folders.HfApi", autospec=True) as hub:
        assert "on top of adapted/policy:1" in rlhf("export", ref, tmp_path / "alone", "--adapter", "--push", "a/b").err
    hub().create_repo.assert_called_once_with("a/b", private=True, exist_ok=True)
    assert hub().upload_folder.call_args.kwargs["folder_path"] == tmp_path / "alone"

    tokens = torch.tensor([[3, 4, 5]])
    base, merged = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("policy", "merged"))
    assert not torch.allclose(base(tokens).logits, merged(tokens).logits, atol=1e-3)
    adapted = PeftModel.from_pretrained(base, tmp_path / "alone")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)
    assert "has no adapter" in rlhf("export", "adapted/policy:1", tmp_path / "none", "--adapter", code=2).err
