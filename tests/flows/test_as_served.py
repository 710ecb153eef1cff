"""A round tests what ships: whole prompts, whole answers, and the export's own decoding."""

import json
from pathlib import Path

import mlflow
import pytest
import transformers as hf

from tests import tiny
from tests.flows.test_rules import FUNCTION, QUICK, direct

SYSTEM = "red blue " * 1500
RECORDING_JUDGE = """
import json
from pathlib import Path

def score(prompts, responses, messages):
    with Path(__file__).with_name("seen.jsonl").open("a") as file:
        file.writelines(json.dumps(turns) + "\\n" for turns in messages)
    return [text.count("good") for text in responses]
"""
COUNTS_CHARACTERS = "def score(responses):\n    return [len(text) for text in responses]\n"
FAILS_ON_GOOD = "def score(responses):\n    return [None if 'good' in text else -1 for text in responses]\n"
LEARNS = {"algorithm": "rloo", "steps": 6, "max_new_tokens": 4, "learning_rate": 0.003}


def table_of(rlhf, run_id, name="gold/test"):
    table = json.loads(Path(rlhf.mlflow.download_artifacts(run_id, f"{name}.json")).read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_the_export_the_command_and_mlflow_write_the_answers_that_the_test_judged(rlhf, tmp_path):
    policy = {"model": "policy", "serving": {"repetition_penalty": 1.2}}
    suites = {"own": {"source": "suite.txt", "judge": FUNCTION, "max_drop": None}}
    gold = {"judge": FUNCTION, "prompts": 8, "max_prompts": 8, "best_of": None, "suites": suites}
    recipe = direct(tmp_path, "served", policy=policy, optimize=LEARNS, gold=gold)
    (tmp_path / "suite.txt").write_text("old new old\nred blue red")
    done = rlhf("run", recipe)
    (entry,) = rlhf("run", recipe, "--json").json["rounds"]
    rows = table_of(rlhf, entry["test_run_id"])
    prompts, judged = [row["prompt"] for row in rows], [row["candidate"] for row in rows]
    assert max(len(text.split()) for text in judged) > 40  # training saw four tokens

    rlhf("export", entry["policy"], tmp_path / "export")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "export")
    written = [model.generate(tokenizer(prompt, return_tensors="pt").input_ids)[0] for prompt in prompts]
    assert [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in written] == list(
        map(str.__add__, prompts, judged)
    )
    assert [row["response"] for row in rlhf("generate", entry["policy"], *prompts, "--json").json["answers"]] == judged
    stored = rlhf.registry.fetch(rlhf.registry.get(entry["policy"]))
    assert mlflow.pyfunc.load_model(str(stored)).predict(prompts) == judged

    assert done.out.count("good") > judged[0].count("good") > 40
    assert "Its most repetitive answer" in done.out
    assert judged[0].strip() in Path(entry["reports"]["policy"]).read_text()


def chat_project(tmp_path, name, system, **policy):
    recipe = tiny.write_project(
        tmp_path,
        name=name,
        policy={"model": "policy", "serving": {"max_new_tokens": 4}, **policy},
        prompts={"source": "chats.jsonl"},
        split={"similarity": 1, "heldout": 0.2, "validation": 0.2, "test": 0.2},
        collect=None,
        reward={"judge": FUNCTION},
        optimize={"steps": 1, "batch_size": 4, "max_new_tokens": 4},
        gold={"judge": FUNCTION, "prompts": 2, "max_prompts": 2, "best_of": None},
    )
    tiny.save(tmp_path / "policy", tiny.model(n_positions=4096, n_layer=1), tiny.tokenizer(chat=True))
    (tmp_path / "judge.py").write_text(RECORDING_JUDGE)
    with (tmp_path / "chats.jsonl").open("w") as file:
        for prompt in tiny.prompts(10):
            turns = [("system", system), ("user", f"old {prompt} " * 20), ("assistant", "so"), ("user", prompt)]
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)
    return recipe


def run_and_watch(rlhf, recipe, monkeypatch):
    """The turns of every prompt that the judge was shown, and the number of tokens in every one that a policy read."""
    from rlhf_core.generation.sampler import BuiltInGenerator

    read = set()
    generate = BuiltInGenerator.generate

    def watched(self, request):
        if request.stop_tokens:  # the stand-in that is timed has none
            read.update(map(len, request.prompts))
        return generate(self, request)

    monkeypatch.setattr(BuiltInGenerator, "generate", watched)
    rlhf("run", recipe)
    return [json.loads(line) for line in recipe.with_name("seen.jsonl").read_text().splitlines()], read


def test_prompts_of_3000_tokens_reach_the_policy_and_the_judge_whole(rlhf, tmp_path, monkeypatch):
    recipe = chat_project(tmp_path, "long-prompts", SYSTEM)
    shown, read = run_and_watch(rlhf, recipe, monkeypatch)
    assert {(len(turns), turns[0]["content"]) for turns in shown} == {(4, SYSTEM)}
    assert read == {3000 + 80 + 1 + 3 + 2 * 4 + 2}  # the four turns, each one's role and end, BOS and the cue


def test_under_a_cut_the_judge_is_shown_what_the_policy_read(rlhf, tmp_path, monkeypatch):
    recipe = chat_project(tmp_path, "cut-prompts", "red blue", max_prompt_tokens=20)
    shown, read = run_and_watch(rlhf, recipe, monkeypatch)
    assert {tuple(turn["role"] for turn in turns) for turns in shown} == {("system", "user")}
    assert read == {2 + 3 + 2 * 2 + 2}


def test_a_served_limit_past_the_context_is_refused(rlhf, tmp_path):
    recipe = direct(tmp_path, "past-context", policy={"model": "policy", "serving": {"max_new_tokens": 5000}})
    assert "Lower `policy.serving.max_new_tokens`" in rlhf("run", recipe, code=2).err


@pytest.mark.long
def test_length_alone_is_not_promoted_unless_it_is_wanted_and_compare_agrees(rlhf, tmp_path):
    policy = {"model": "policy", "serving": {"temperature": 1, "max_new_tokens": 8}}
    gold = {"judge": FUNCTION, "prompts": 64, "guards": tiny.NO_GUARDS, "best_of": None}
    recipe = direct(tmp_path, "wordy", policy=policy, optimize=LEARNS, gold=gold)
    (tmp_path / "judge.py").write_text(COUNTS_CHARACTERS)
    (first,) = rlhf("run", recipe, "--json").json["rounds"]
    assert (first["outcome"], first["diagnosis"]["cause"]) == ("not_better", "only_longer") and first["win_rate"] > 0.7
    compare = "compare", first["original"], first["policy"], "--recipe", recipe, "--json"
    assert "no gain at equal length" in rlhf(*compare).json["verdict"]

    wanted = "--set", "gold.allow_longer=true"
    assert "clearly beats every other" in rlhf(*compare, *wanted).json["verdict"]
    assert rlhf("run", recipe, "--more", 1, *wanted, "--json").json["rounds"][1]["promoted"]


@pytest.mark.long
def test_a_candidate_that_undoes_what_the_champion_mended_is_not_promoted(rlhf, tmp_path):
    guards = tiny.NO_GUARDS | {"max_unfinished_increase": 0.3}
    gold = {"judge": FUNCTION, "prompts": 32, "guards": guards, "best_of": None, "allow_longer": True}
    policy = {"model": "policy", "serving": {"temperature": 1, "max_new_tokens": 4}}
    recipe = direct(tmp_path, "undone", policy=policy, optimize=LEARNS | {"start": "original"}, gold=gold)
    (tmp_path / "judge.py").write_text(COUNTS_CHARACTERS.replace("len(text)", "-len(text)"))
    assert rlhf("run", recipe, "--json").json["rounds"][0]["promoted"]

    (tmp_path / "judge.py").write_text(COUNTS_CHARACTERS)
    second = rlhf("run", recipe, "--more", 1, "--json").json["rounds"][1]
    assert second["champion_win_rate"] > 0.7 and second["outcome"] == "guard_failed"
    assert "A guard failed: against the champion, unfinished went" in second["reason"]


def test_a_candidate_on_which_gold_fails_is_not_promoted_and_the_report_says_so(rlhf, tmp_path):
    gold = {"judge": {"kind": "function", "function": "fails.py:score"}, "prompts": 64, "guards": tiny.NO_GUARDS}
    policy = {"model": "policy", "serving": {"temperature": 1, "max_new_tokens": 6}}
    recipe = direct(tmp_path, "failing", policy=policy, optimize=QUICK | LEARNS, gold=gold)
    (tmp_path / "fails.py").write_text(FAILS_ON_GOOD)
    (entry,) = rlhf("run", recipe, "--json").json["rounds"]
    assert (entry["outcome"], entry["diagnosis"]["cause"]) == ("gold_unreliable", "gold_abstained")
    assert "The judge gave no verdict on" in Path(entry["reports"]["policy"]).read_text()
