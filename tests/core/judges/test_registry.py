import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from rlhf_core.data.records import PromptRow, Vote
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError, PassingFault, WaitingForLabels
from rlhf_core.judges import registry
from rlhf_core.judges.base import Request
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.llm.kinds import calls_spent
from rlhf_core.judges.llm_settings import CritiqueJudge, LLMJudge
from rlhf_core.judges.model import reward_model_of
from rlhf_core.judges.registry import check_judge, identify_judge, load_judge, load_scorer
from rlhf_core.judges.settings import (
    HoldoutJudge,
    HumanJudge,
    ImplicitJudge,
    JudgeCost,
    LocalModel,
    MathJudge,
    ModelJudge,
)
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import Batch
from rlhf_core.models.storage.catalog import ImplicitTraining, ModelCatalog
from rlhf_core.models.storage.source import write_notes
from rlhf_core.recipe import Recipe, load_recipe
from rlhf_core.runtime.hashing import digest
from tests import ROOT, tiny
from tests.core.judges.scripted import one_answer, scripted_server

EXAMPLE = ROOT / "examples" / "plugins" / "brevity_judge.py"
BREVITY = "brevity_judge.py:Brevity"
CATALOG = ModelCatalog()
REQUESTS = [Request("p", ("good", "a b c d")), Request("q", ("", "good good"))]
OTHERS = """
from __future__ import annotations
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from pydantic import BaseModel, Field
from rlhf_core.data.records import Vote

class Shortest:
    def __init__(self, fault: str = ""):
        self.fault = fault
    def compare(self, requests, reporter):
        if self.fault:
            return eval(self.fault)
        return [[Vote(tuple(map(len, request.responses)))] if all(request.responses) else [] for request in requests]

@dataclass
class Typed:
    file: Path
    words: list[str] = field(default_factory=list)
    limit: Annotated[int, Field(gt=0)] = 1
    def score(self, requests):
        return [isinstance(self.file, Path) + len(self.words) + self.limit]

class Model(BaseModel):
    file: Path
    words: list[str] = Field(default_factory=list)
    limit: int = Field(1, gt=0)
    score = Typed.score

class Offline:
    def score(self, requests):
        raise ConnectionResetError("gone")

class Idle: ...

def function(prompts, responses): ...
"""


@pytest.fixture
def context():
    return JudgeContext(CATALOG, Hardware())


def recipe_with(folder, judge, section="gold"):
    folder.mkdir(exist_ok=True)
    if not (folder / EXAMPLE.name).exists():
        shutil.copy(EXAMPLE, folder)
    (folder / "others.py").write_text(OTHERS)
    values = {"name": "bot", "policy": {"model": "m"}, "preferences": {"sources": ["v.csv"]}, section: {"judge": judge}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values))
    return load_recipe(folder / "recipe.yaml")


def gold(folder, kind, **keys):
    return recipe_with(folder, {"kind": kind, **keys}).gold.judge


@pytest.mark.parametrize("section", ["gold", "collect", "reward"])
def test_the_example_scores_by_its_settings_wherever_a_judge_goes(tmp_path, context, section):
    settings = recipe_with(tmp_path, {"kind": BREVITY, "most_words": 2}, section).judges[f"{section}.judge"]
    assert load_scorer(settings, context).score(REQUESTS) == [1, 0.5, 0, 1]
    assert identify_judge(settings, CATALOG).scores_freely
    assert registry.worker_loader(settings, CATALOG) is None


def test_a_class_can_be_named_by_its_module(tmp_path, context, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parents[1])
    settings = gold(tmp_path, "plugins.brevity_judge:Brevity", most_words=1)
    assert load_scorer(settings, context).score(REQUESTS) == [1, 0.25, 0, 0.5]


@pytest.mark.parametrize("name", ["Typed", "Model"])
def test_a_class_gets_its_declared_types_and_defaults(tmp_path, context, name):
    settings = gold(tmp_path, f"others.py:{name}", file="a.txt", limit="10")
    assert load_scorer(settings, context).score([Request("p", ("a",))]) == [11]
    assert identify_judge(settings, CATALOG).name == f"others.py:{name}"
    with pytest.raises(InputError, match="greater than 0"):
        gold(tmp_path, f"others.py:{name}", file="a.txt", limit=0)


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        ({"kind": BREVITY, "most_word": 2}, "`reward.judge`, unknown key 'most_word'. Did you mean 'most_words'"),
        ({"kind": BREVITY, "most_words": "few"}, "`reward.judge.most_words` is 'few'. It should be a valid integer"),
        ({"kind": "others.py:Typed"}, "`reward.judge.file` is required"),
        ({"kind": "others.py:Shortest"}, "only compares answers"),
        ({"kind": "others.py:Idle"}, "needs a method"),
        ({"kind": "others.py:function"}, "kind: function"),
        ({"kind": "others.py:Absent"}, "no class named 'Absent'"),
        ({"kind": "absent.py:Brevity"}, "does not exist"),
    ],
)
def test_a_bad_plugin_is_refused_when_the_recipe_loads(tmp_path, judge, message):
    with pytest.raises(InputError, match=message):
        recipe_with(tmp_path, judge, "reward")


def test_identity_follows_source_and_settings_and_not_the_folder(tmp_path):
    def identity(folder, **keys):
        return identify_judge(gold(tmp_path / folder, BREVITY, **keys), CATALOG).identity

    first = identity("a")
    assert first == identity("b") == identity("a", most_words=50)
    assert first != identity("a", most_words=3)
    (tmp_path / "a" / EXAMPLE.name).write_text(EXAMPLE.read_text() + "# edited\n")
    assert first != identity("a")


def test_a_recipe_with_a_plugin_survives_json_and_another_process(tmp_path):
    recipe = recipe_with(tmp_path, {"kind": "others.py:Typed", "file": "a.txt"})
    assert Recipe.model_validate_json(recipe.model_dump_json()).gold == recipe.gold
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).gold.judge.options, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(recipe), capture_output=True, check=True)
    assert done.stdout.decode().strip() == "{'file': 'a.txt'} False"


def test_a_comparer_votes_as_a_model_or_abstains(tmp_path, context):
    settings = gold(tmp_path, "others.py:Shortest")
    assert load_judge(settings, context).compare(REQUESTS) == [(Vote((4, 7), "model", "others.py:Shortest"),), ()]
    with pytest.raises(InputError, match="compares answers"):
        load_scorer(settings, context)


@pytest.mark.parametrize("fault", ["None", "[[]]", "[Vote((0, 1))] * 2", "[[Vote((0,))]] * 2", "[[Vote((0, .5))]] * 2"])
def test_malformed_votes_are_refused(tmp_path, context, fault):
    with pytest.raises(InputError, match="must return a list of votes"):
        load_judge(gold(tmp_path, "others.py:Shortest", fault=fault), context).compare(REQUESTS)


def test_a_lost_connection_can_be_retried(tmp_path, context):
    with pytest.raises(PassingFault, match="Offline raised at line"):
        load_scorer(gold(tmp_path, "others.py:Offline"), context).score(REQUESTS)


def test_settings_say_what_a_judge_holds_and_costs():
    assert ImplicitJudge(model="m").local_models == [LocalModel("m", is_policy=True)] * 2
    assert ModelJudge(model="m").local_models == [LocalModel("m", is_policy=False)]
    assert HoldoutJudge(model="m").local_models == LLMJudge(model="m", base_url="http://localhost").local_models == []
    assert LLMJudge(model="m", samples=2).cost(10, 3, 30) == JudgeCost(120, "calls")
    assert CritiqueJudge(model="m", samples=2).cost(10, 3, 30) == JudgeCost(60, "calls")
    assert HumanJudge(votes=2).cost(10, 3, 30) == JudgeCost(20, "votes by people")
    assert HoldoutJudge().model_dump() == {"kind": "holdout", "model": None, "sees_reasoning": False}


def test_every_built_in_loads_and_only_checkers_read_rows():
    for name in registry.JUDGES.built_ins:
        registry.JUDGES.load(name)
    check_judge(HoldoutJudge(), [PromptRow("p", {})])
    with pytest.raises(InputError, match="has no `answer`"):
        check_judge(MathJudge(), [PromptRow("p", {})])


def test_the_reserve_holds_back_an_llm_judge_and_no_other(tmp_path, context):
    context = replace(context, call_log=tmp_path / "calls.db", account="round", reserve=2, may_stop_early=True)
    with scripted_server() as server:
        settings = LLMJudge(model="m", base_url=server.url, max_calls=4)
        assert sum(map(len, load_judge(settings, context).compare(REQUESTS))) == 1
        assert calls_spent(context) == 2
        server.reply = one_answer
        critique = CritiqueJudge(model="m", base_url=server.url, max_calls=4)
        assert load_scorer(critique, replace(context, call_log=None, account=None)).score(REQUESTS) == [3, 2, 2, 4]
    options = digest({"rubric": None, "principles": [], "samples": 1, "temperature": None, "max_tokens": 512})[:8]
    judge = identify_judge(critique, CATALOG)
    assert judge.identity == f"m at {server.url} ({options}) scoring"
    assert judge.weights_identity == f"m at {server.url}"
    assert not judge.scores_freely


def test_people_are_asked_in_the_contexts_batch(tmp_path, context):
    context = replace(context, labels=tmp_path / "labels.db", recipe_name="bot", round=2, purpose="collect")
    with pytest.raises(WaitingForLabels):
        load_judge(HumanJudge(), context).compare(REQUESTS)
    assert list(LabelQueue(context.labels).waiting()) == [Batch("bot", 2, "collect")]


def test_each_worker_can_load_a_classifier_for_itself(tmp_path):
    tiny.save(tmp_path, tiny.classifier())
    settings = ModelJudge(model=str(tmp_path))
    here = load_scorer(settings, JudgeContext(CATALOG, tiny.cpu()))
    there = pickle.loads(pickle.dumps(registry.worker_loader(settings, CATALOG)))(tiny.cpu())
    assert here.score(REQUESTS) == there.score(REQUESTS)
    assert reward_model_of(here) is here.model
    weights = CATALOG.resolve(settings.model).identity
    assert identify_judge(settings, CATALOG).identity == weights
    shorter = identify_judge(ModelJudge(model=str(tmp_path), max_length=8), CATALOG)
    assert shorter.identity == f"{weights} ({digest([None, 'auto', 8])[:8]})"


def test_an_implicit_judge_takes_its_reference_from_the_catalog(tmp_path):
    class Lineage(ModelCatalog):
        def implicit_training(self, name):
            return ImplicitTraining(name, beta=0.3)

    tiny.save(tmp_path, tiny.model())
    write_notes(tmp_path, "policy", {"max_new_tokens": 8})
    settings = ImplicitJudge(model=str(tmp_path))
    with pytest.raises(InputError, match="not trained here by DPO"):
        identify_judge(settings, CATALOG)
    weights = CATALOG.resolve(settings.model).identity
    assert identify_judge(settings, Lineage()).identity == f"{weights} (implicit, {digest(weights, 0.3)[:8]})"
    assert load_judge(settings, JudgeContext(Lineage(), tiny.cpu())).beta == 0.3
