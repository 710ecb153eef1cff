"""What decides a release, under one name. Each test goes on from where the last left it."""

import json
from pathlib import Path

import mlflow
import pytest
from selenium.webdriver import Keys
from transformers import AutoTokenizer

from rlhf_core import InputError, read_preferences
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.flows.project import Project
from tests import tiny
from tests.browser import chromium
from tests.core.judges.scripted import likes_good, scripted_server
from tests.core.labelling.test_people import label_server
from tests.flows.test_labelling_page import Site

pytestmark = pytest.mark.long
NAME = "release"
SYSTEM = "play a new song"
FUNCTION = {"kind": "function", "function": "judge.py:score"}
# The word that training makes the policy stop writing is the right answer here.
TASK = """
task: says_bad
dataset_path: json
dataset_kwargs: {data_files: {test: "FOLDER/questions.jsonl"}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: [bad, good]
doc_to_target: 0
metric_list: [{metric: acc}]
"""


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        server.reply = lambda question: likes_good(question) if "<answer-A" in question else "good " * 7
        yield server


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, server):
    gold = {"judge": {"kind": "llm", "model": "cheap", "base_url": server.url}, "confirm": {"judge": {"kind": "human"}}}
    gold |= {"prompts": 32, "max_prompts": 32, "validation_prompts": 8, "guards": tiny.NO_GUARDS, "best_of": None}
    policy = {"model": "policy", "system": SYSTEM, "serving": {"temperature": 1, "max_new_tokens": 6}}
    optimize = {"steps": 8, "max_new_tokens": 6, "learning_rate": 0.01, "unfinished_penalty": 0, "loop_penalty": 0}
    sections = {"collect": None, "reward": {"judge": FUNCTION}, "optimize": optimize, "policy": policy}
    folder = tmp_path_factory.mktemp(NAME)
    path = tiny.write_project(folder, name=NAME, gold=gold | {"allow_longer": True}, **sections)
    tiny.save(folder / "policy", tiny.model(initializer_range=0.05), tiny.tokenizer(chat=True))
    tiny.save(
        folder / "other", tiny.model("llama", initializer_range=0.05), tiny.tokenizer(tiny.WORDS[::-1], chat=True)
    )
    return path


def page_of(entry):
    return Path(entry["reports"]["policy"]).read_text()


def label(rlhf, best):
    """Vote in a browser on all that is open. `best` picks among the counts of the word that gold likes."""
    queue = LabelQueue(rlhf.workspace.labels)
    with label_server(rlhf.workspace.root, NAME) as server, chromium() as browser:
        site = Site(rlhf.workspace, queue, server, browser)
        browser.get(site.url)
        site.wait(lambda: site.find("#welcome").is_displayed())
        site.press("Ann", Keys.ENTER)
        (progress,) = queue.waiting(NAME).values()
        for done in range(progress.items):
            site.wait(lambda done=done: site.find("#progress").text.startswith(f"{done} of"))
            counts = [answer.text.split().count("good") for answer in site.all(".answer")]
            site.press(str(1 + counts.index(best(counts))), Keys.ENTER)
        site.wait(lambda: all(batch.ready for batch in queue.waiting(NAME).values()))


def test_people_overrule_a_judge_and_their_votes_are_kept_apart(rlhf, recipe, server):
    assert "final test" in rlhf("run", recipe, code=4).err
    assert all(SYSTEM in request["messages"][0]["content"] for request in server.seen[1:])
    label(rlhf, best=min)
    assert "25 vote(s) on this round's final test" in rlhf("run", recipe, "--set=optimize.steps=2", code=2).err
    assert "25 vote(s)" in rlhf("run", recipe, "--set=policy.model=other", code=2).err
    assert "no longer asks them" in rlhf("run", recipe, "--set=gold.confirm=null", code=2).err
    assert "Unclear after 25 pairs" in rlhf("run", recipe, code=4).err
    label(rlhf, best=min)
    result = rlhf("run", recipe, "--json").json
    (entry,) = result["rounds"]
    assert (entry["outcome"], entry["rests_on"], result["champion"]) == ("not_confirmed", "people", f"{NAME}/policy:1")
    assert entry["champion_win_rate"] > 0.8 > 0.2 > entry["confirm_win_rate"] and entry["confirm_prompts"] == 50
    assert entry["judge_audit"]["agreement"]["value"] == 0
    assert all(text in page_of(entry) for text in ("Gold, in round 1", "Who decided the test", "phrase &#39;good"))
    assert rlhf.flow_runs(NAME)[-1][1].name == "NotConfirmed"
    votes = Project(NAME, rlhf.workspace.root).votes()
    assert (len(votes), set(votes.test_of), set(votes.annotator)) == (50, {"round 1"}, {"Ann"})
    with pytest.raises(InputError, match="a vote on a test"):
        read_preferences(votes)


def test_the_export_has_the_system_prompt_and_its_card_names_the_word(rlhf, tmp_path):
    rlhf("export", f"{NAME}/policy:2", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert f"system {SYSTEM}" in tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert "This rests on the word of people." in (tmp_path / "model/README.md").read_text()


def test_a_new_base_with_other_tokens_challenges_and_a_rival_or_a_task_can_stop_it(rlhf, recipe, server, monkeypatch):
    folder = recipe.parent
    (folder / "own_tasks").mkdir()
    (folder / "own_tasks/task.yaml").write_text(TASK.replace("FOLDER", str(folder)))
    (folder / "questions.jsonl").write_text("\n".join(json.dumps({"question": text}) for text in tiny.prompts(60)))
    (folder / "log.csv").write_text("prompt,response\n" + "\n".join(f"{text},bad" for text in tiny.prompts(500)))
    rivals = {"log": {"answers": "log.csv"}, "edited": {"model": "policy", "system": "be red"}}
    new_base = ["--set=policy.model=other", "--set=gold.confirm=null", "--more=1", "--json"]

    def play(**gold):
        changes = [f"--set=gold.{key}={json.dumps(value)}" for key, value in gold.items()]
        return rlhf("run", recipe, *new_base, *changes).json["rounds"][-1]

    hosted = {"base_url": server.url, "model": "big"}
    tasks = {"says_bad": {"include_path": "own_tasks"}}
    entry = play(rivals=rivals | {"hosted": hosted}, benchmarks=tasks, guards=tiny.NO_GUARDS | {"min_length_ratio": 2})
    assert (entry["original"], entry["alpha"]) == (f"{NAME}/policy:3", pytest.approx(0.05 / 6))
    assert entry["outcome"] == "guard_failed" and "against the champion, length went" in entry["reason"]
    assert "the benchmark says_bad fell" in entry["reason"] and entry["benchmarks"]["says_bad"]["candidate"] == 0
    assert entry["rivals"]["hosted"] == 0 and min(entry["rivals"]["log"], entry["rivals"]["edited"]) > 0.8
    assert entry["rests_on"] == "checked_model" and "Gold, in round 1" in page_of(entry)
    ledger = Ledger(rlhf.workspace, NAME)
    assert ledger.champion() == f"{NAME}/policy:1" and ledger.former_champions() == {ledger.champion()}

    assert f"{NAME}/policy:1: length went" not in page_of(entry)

    entry = play(rivals=rivals)
    assert (entry["outcome"], entry["original"]) == ("promoted", f"{NAME}/policy:3")
    assert entry["prompts"] == ledger.rounds()[0].prompts

    def served_architecture():
        monkeypatch.setenv("MLFLOW_TRACKING_URI", rlhf.workspace.database_uri)
        model = mlflow.pyfunc.load_model(f"models:/{NAME}.policy@champion")
        assert len(model.predict(["a film"])) == 1
        return json.loads((model._model_impl.policy.folder / "config.json").read_text())["model_type"]

    assert served_architecture() == "llama"
    rlhf("promote", f"{NAME}/policy:2")
    assert served_architecture() == "gpt2"


def test_people_judge_a_comparison_with_a_rival(rlhf, recipe):
    rival = recipe.with_name("log.csv")
    by_people = [
        "--set=gold.judge={kind: human}",
        "--set=gold.confirm=null",
        "--set=gold.prompts=10",
        "--set=policy.system=be blue",
    ]
    command = ["compare", rival, f"{NAME}/policy@champion", "--recipe", recipe, *by_people, "--json"]
    rlhf(*command, code=4)
    queue = LabelQueue(rlhf.workspace.labels)
    while item := queue.next("Bo", NAME):
        assert [turn["content"] for turn in item.prompt if turn["role"] == "system"] == ["be blue"]
        queue.mark(item.id, "Bo", [int(text == "bad") for text in item.answers])
    result = rlhf(*command).json
    assert (result["pairs"][0]["win_rate"], result["rests_on"], result["guards_unchecked"]) == (
        1,
        "people",
        [str(rival)],
    )
    assert [state.name for _, state in rlhf.flow_runs(NAME)[-2:]] == ["Continued", "Completed"]
    assert Project(NAME, rlhf.workspace.root).votes().test_of.value_counts()["compare"] == 10


def test_judges_and_a_file_of_votes_are_ranked_on_peoples_votes(rlhf, recipe, tmp_path):
    people = tiny.write_pairs(tmp_path / "people.jsonl", 60)
    contrary = tiny.write_pairs(tmp_path / "contrary.jsonl", 40)
    contrary.write_text(
        contrary.read_text().replace("chosen", "x").replace("rejected", "chosen").replace('"x"', '"rejected"')
    )
    function = f"{recipe.with_name('judge.py')}:score"
    result = rlhf("eval-reward", contrary, function, "--data", people, "--voters", "person", "--json").json
    ranked = [(one["name"], one["accuracy"]["count"], one["behind_interval"]) for one in result["ranking"]]
    assert ranked == [(function, 40, [0, 0]), (str(contrary), 40, [1, 1])]
    assert "agrees with people on 100.0%" in result["judges"][function]["summary"]


def test_a_candidate_that_beats_the_champion_and_loses_to_a_rival_is_not_promoted(rlhf, recipe, server):
    hosted = json.dumps({"hosted": {"base_url": server.url, "model": "big"}})
    changes = ["--set=name=outrun", f"--set=gold.rivals={hosted}", "--json"]
    result = rlhf("run", recipe, *changes).json
    (entry,) = result["rounds"]
    assert (entry["outcome"], entry["diagnosis"]["cause"], result["champion"]) == (
        "rival_better",
        "rival_better",
        "outrun/policy:1",
    )
    assert (entry["rests_on"], entry["confirm_prompts"]) == ("unchecked_model", None)
