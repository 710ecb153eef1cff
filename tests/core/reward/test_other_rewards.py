"""Pairwise and process reward models."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.solutions import Solution
from rlhf_core.evaluation.rewards.evidence import step_accuracy
from rlhf_core.judges.base import Request
from rlhf_core.judges.model_kinds import load_model_judge
from rlhf_core.judges.settings import ModelJudge
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward import training
from rlhf_core.reward.examples import encode_examples
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.pairwise import as_orders, both_orders
from rlhf_core.reward.process import ProcessModel
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import Fitting
from rlhf_core.runtime.reporter import SILENT, Reporter
from tests import tiny
from tests.core.policy.training import votes


def solutions(count):
    """A step is wrong if it says "bad"."""
    kinds = [("good", "so", "red"), ("good", "bad", "so"), ("bad", "so"), ("so", "good", "bad")]
    return [
        Solution(f"{prompt} ", steps=steps, labels=tuple(step != "bad" for step in steps))
        for index, prompt in enumerate(tiny.prompts(count))
        for steps in [kinds[index % 4]]
    ]


@pytest.fixture
def base(tmp_path):
    return find_model(str(tiny.save(tmp_path / "base", tiny.model("llama"))))


def plain_score(model, text):
    return model.classifier.model(torch.tensor([tiny.tokenizer()(text)["input_ids"]])).logits[0, 0]


def fitted(base, folder, kind, reporter=SILENT):
    settings = RewardTraining(kind=kind, learning_rate=3e-3, epochs=6, max_length=40, batch_size=8)
    typical = ["a", "a"], ["good", "bad"]
    Fitting(base, settings, 1, 0, votes(48), [], solutions(200)[::3], typical, [], folder, folder / "output")(
        tiny.cpu(), reporter
    )
    return load_model_judge(find_model(str(folder / "output")), ModelJudge(model="unused"), tiny.cpu(), raw=True)


def test_the_pairwise_loss_is_on_the_gap_between_the_two_orders(base):
    model = RewardModel.from_base(base, Scoring("plain", 64, kind="pairwise"), tiny.cpu(), 0)
    (pair,) = as_orders(model, [Comparison("a", tuple(map(Response, ["good", "so", "bad"])), (Vote((1, None, 0)),))])
    (example,) = encode_examples(model, [pair], SILENT)
    loss = training.example_loss(model.forward(example.sequences), example, RewardTraining())
    model.classifier.model.set_attn_implementation("eager")
    gap = plain_score(model, "a Answer A: bad Answer B: good") - plain_score(model, "a Answer A: good Answer B: bad")
    assert loss.item() == pytest.approx(-logsigmoid(gap).item(), abs=1e-5)
    assert all(model.encode("a", text).count(7) == 1 for text in both_orders(model, "so " * 200, "bad"))


def test_the_process_loss_is_each_steps_own(base):
    model = ProcessModel.from_base(base, Scoring("plain", 64, kind="process"), tiny.cpu(), 0)
    (example,) = model.examples([Solution("the old film ", steps=("so good", "bad"), labels=(True, False))])
    loss = example.loss(model.forward(example.sequences))
    (reward,) = model.raw_scores(["the old film "], ["so good\n\nbad"])
    model.classifier.model.set_attn_implementation("eager")
    first, second = plain_score(model, "the old film so good"), plain_score(model, "the old film so good bad")
    assert loss.item() == pytest.approx(-(logsigmoid(first) + logsigmoid(-second)).item() / 2, abs=1e-5)
    assert reward == pytest.approx(min(first, second).item(), abs=1e-5)


def test_steps_past_the_length_limit_are_not_learned(base):
    model = ProcessModel.from_base(base, Scoring("plain", 8, kind="process"), tiny.cpu(), 0)
    (example,) = model.examples([Solution("a ", steps=("so good", "so " * 9, "bad"), labels=(True, True, False))])
    assert example.labels == (True,) and len(example.sequences) == 1


def test_a_pairwise_model_learns_and_the_order_does_not_matter(base, tmp_path):
    judge = fitted(base, tmp_path, "pairwise")
    cast = judge.compare([Request("red song", ("good", "bad so", "good")), Request("red song", ("bad so", "good"))])
    assert [[vote.ranks for vote in row] for row in cast] == [[(0, 1, None), (0, None, 0), (None, 1, 0)], [(1, 0)]]


def test_a_process_model_finds_the_wrong_step(base, tmp_path):
    judge, unseen = fitted(base, tmp_path, "process"), solutions(96)[1::3]
    assert step_accuracy(judge.model, unseen, range(32)).value > 0.9
    right, wrong, blank = judge.score([Request("red song is ", ("good\nso\nred", "good\nbad\nso", ""))])
    assert right > 0 > wrong and blank < right


@pytest.mark.parametrize("kind", ["pairwise", "process"])
def test_a_resumed_run_equals_an_unbroken_one(base, tmp_path, monkeypatch, kind):
    class Interrupting(Reporter):
        def metrics(self, values, step=0):
            if step == 28:
                raise KeyboardInterrupt

    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(KeyboardInterrupt):
        fitted(base, tmp_path / "broken", kind, Interrupting())
    assert len(list(tmp_path.glob("broken/training-2-step-*"))) == 1
    for name in ("broken", "whole"):
        fitted(base, tmp_path / name, kind)
    assert len({(tmp_path / name / "output/model.safetensors").read_bytes() for name in ("broken", "whole")}) == 1


def test_a_step_of_several_lines_is_learned_on_the_texts_by_which_it_is_scored(base):
    model = ProcessModel.from_base(base, Scoring("plain", 64, kind="process"), tiny.cpu(), 0)
    (example,) = model.examples([Solution("a ", steps=("so\n\n good", "bad"), labels=(True, False))])
    assert example.labels == (True, True, False)
    (reward,) = model.raw_scores(["a "], ["so\n\n good\nbad"])
    assert reward == pytest.approx(model.forward(example.sequences).min().item(), abs=1e-5)
