import json
import math
import statistics
import subprocess
import sys

import pytest
import torch
import transformers as hf

from rlhf_core.data.records import Comparison, Pair, Response, Vote
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.judges.base import Request
from rlhf_core.judges.model import ModelScorer
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward import training
from rlhf_core.reward.examples import encode_examples
from rlhf_core.reward.losses import comparison_loss, pair_loss, pair_targets
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.runtime.reporter import SILENT, Reporter
from tests import tiny

PROMPTS = ["the film", "a", "the old book was very very very", "a"]
ANSWERS = [" is good", " bad bad bad bad bad bad", " so", ""]


def fresh(tmp_path, architecture="gpt2", max_length=64, hardware=None, **words):
    kind = hf.AutoModel if architecture == "bert" else hf.AutoModelForCausalLM
    folder = tiny.save(tmp_path / "base", tiny.model(architecture, kind), tiny.tokenizer(**words))
    return RewardModel.from_base(find_model(str(folder)), Scoring("auto", max_length), hardware or tiny.cpu(), seed=0)


def ranked(prompt, *texts):
    return Comparison(prompt, tuple(map(Response, texts)), (Vote(tuple(range(len(texts)))),))


@pytest.mark.parametrize(("gap", "p", "loss", "gradient"), [(0.2, 0.550, 0.598, -0.450), (-1.7, 0.154, 1.868, -0.846)])
def test_pair_loss_check_values(gap, p, loss, gradient):
    gap = torch.tensor(gap, requires_grad=True)
    value = pair_loss(gap, torch.tensor(1.0))
    value.backward()
    assert (math.exp(-value.item()), value.item(), gap.grad.item()) == pytest.approx((p, loss, gradient), abs=5e-4)


def test_a_tie_is_half_a_vote_and_the_loss_is_least_at_the_vote_share():
    votes = (Vote((0, 1)), Vote((0, 1)), Vote((0, 0)), Vote((1, 0)))
    comparison = Comparison("a", (Response("x"), Response("y")), votes)
    assert comparison.pairs() == [Pair(0, 1, 0.625)]
    rewards = torch.tensor([[math.log(0.625 / 0.375)], [0.0]], requires_grad=True)
    comparison_loss(rewards, pair_targets(comparison, "xy")).backward()
    assert rewards.grad.abs().max() < 1e-6


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "bloom", "bert"])
@pytest.mark.parametrize("words", [{}, {"padding_side": "left"}, {"pad": "</s>"}, {"pad": None}, {"chat": True}])
def test_a_score_is_the_same_alone_batched_and_in_plain_transformers(tmp_path, architecture, words):
    model = fresh(tmp_path, architecture, **words)
    batched = model.raw_scores(PROMPTS, ANSWERS)
    alone = [model.raw_scores([p], [a])[0] for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    model.save(tmp_path / "saved")
    plain = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved", attn_implementation="eager")
    served = []
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        tokens = model.encode(prompt, answer)
        types = {"token_type_ids": torch.tensor([model.encoder.token_types(tokens)])} if architecture == "bert" else {}
        served.append(plain(torch.tensor([tokens]), **types).logits.item())
    assert batched == pytest.approx(alone, abs=1e-4)
    assert batched == pytest.approx(served, abs=1e-4)
    assert len(set(batched)) == 4


def test_normalisation_format_and_limit_survive_a_new_process(tmp_path):
    model = fresh(tmp_path, max_length=7, chat=True)
    model.normalise(PROMPTS, ANSWERS)
    scores = ModelScorer(model).score([Request(p, (a,)) for p, a in zip(PROMPTS, ANSWERS, strict=True)])
    assert (statistics.fmean(scores), statistics.pstdev(scores)) == pytest.approx((0, 1), abs=1e-6)
    model.save(tmp_path / "saved")
    script = f"""
from rlhf_core.judges.model import *
from rlhf_core.models.storage.finding import find_model
from tests.tiny import cpu
model = RewardModel.load(find_model({str(tmp_path / "saved")!r}), cpu())
print(ModelScorer(model).score([Request(p, (a,)) for p, a in zip({PROMPTS}, {ANSWERS})]))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == pytest.approx(scores, abs=1e-4)


def test_a_checkpoint_without_a_trained_head_is_refused(tmp_path):
    with pytest.raises(InputError, match="no trained scoring head"):
        RewardModel.load(find_model(str(tiny.save(tmp_path, tiny.model()))), tiny.cpu())


def test_several_classes_score_by_the_labels_log_odds(tmp_path):
    network = tiny.classifier("bert", num_labels=3, id2label={0: "sad", 1: "flat", 2: "glad"})
    source = find_model(str(tiny.save(tmp_path, network)))
    with pytest.raises(InputError, match="sad, flat, glad"):
        RewardModel.load(source, tiny.cpu())
    p = network(torch.tensor([tiny.tokenizer()("the film")["input_ids"]])).logits.softmax(-1)[0, 2].item()
    score = RewardModel.load(source, tiny.cpu(), "GLAD").raw_scores(["the"], [" film"])
    assert score == pytest.approx([math.log(p / (1 - p))], abs=1e-4)


def test_a_non_finite_score_names_the_answer(tmp_path):
    model = fresh(tmp_path)
    model.classifier.model.score.weight.data.fill_(math.nan)
    with pytest.raises(RlhfError, match="' is good' as nan"):
        model.raw_scores(PROMPTS, ANSWERS)


def test_pairs_made_identical_by_truncation_are_dropped_and_counted(tmp_path):
    class Counting(Reporter):
        def metrics(self, values, step=0):
            self.values = values

    same_start = ranked("a", " so" * 20 + " good", " so" * 20 + " bad")
    examples = encode_examples(
        fresh(tmp_path, max_length=8), [same_start, ranked("a", " good", " bad")], seen := Counting()
    )
    assert len(examples) == 1
    assert seen.values["reward_model/identical_pairs"] == 1
    assert seen.values["reward_model/cut_texts"] == 2


@pytest.mark.parametrize("architecture", ["llama", "bert"])
@pytest.mark.parametrize("budget", [4, 4096])
def test_the_gradient_is_that_of_the_plain_formula_whatever_the_split(tmp_path, architecture, budget):
    comparisons = [ranked("the film", " good", " so so so", " bad", " a"), ranked("a", " very very good", " bad")]
    model = fresh(tmp_path, architecture, hardware=tiny.cpu(micro_batch_tokens=budget))
    network = model.classifier.model
    loss = 0
    for comparison in comparisons:
        r = torch.cat([model.forward([model.encode(comparison.prompt, text)]) for text in comparison.texts])
        terms = [torch.nn.functional.softplus(r[j] - r[i]) for i in range(len(r)) for j in range(i + 1, len(r))]
        loss = loss + (sum(terms) / len(terms) + 0.01 * r.mean() ** 2) / 2
    expected = torch.autograd.grad(loss, list(network.parameters()))
    optimiser = Optimiser("reward model", network.parameters(), tiny.cpu(), 1e-3)
    examples, settings = encode_examples(model, comparisons, SILENT), RewardTraining()
    training.accumulate_gradients(model, examples, lambda e, r: training.example_loss(r, e, settings), optimiser, 0.01)
    torch.testing.assert_close([p.grad for p in network.parameters()], list(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_it_learns_and_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, architecture):
    class Interrupting(Reporter):
        def metrics(self, values, step=0):
            if step == 7:
                raise KeyboardInterrupt

    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    data = [ranked(prompt, " good", " bad") for prompt in tiny.prompts(48)]
    settings = RewardTraining(batch_size=8, epochs=2, learning_rate=3e-3)
    whole, broken, resumed = (fresh(tmp_path, architecture) for _ in range(3))
    training.train_reward_model(whole, data, settings, 0, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        training.train_reward_model(broken, data, settings, 0, tmp_path / "broken", Interrupting())
    training.train_reward_model(resumed, data, settings, 0, tmp_path / "broken")
    good, bad = whole.raw_scores(["red song is"] * 2, [" good", " bad"])
    assert good > bad + 1
    torch.testing.assert_close(
        resumed.classifier.model.state_dict(), whole.classifier.model.state_dict(), atol=0, rtol=0
    )


def test_centring_keeps_the_rewards_near_zero(tmp_path):
    """The loss on votes sees only differences, so nothing else undoes an offset."""
    votes = [ranked(prompt, " good", " bad") for prompt in tiny.prompts(32)]
    offsets = []
    for centring in (0, 1):
        model = fresh(tmp_path / str(centring))
        with torch.no_grad():
            model.classifier.model.transformer.ln_f.bias += 3 * model.classifier.model.score.weight[0].sign()
        settings = RewardTraining(centring=centring, harden=False, learning_rate=0.01, batch_size=4, epochs=4)
        training.train_reward_model(model, votes, settings, 0, tmp_path / f"checkpoints-{centring}")
        sequences = [model.encode(vote.prompt, text) for vote in votes for text in vote.texts]
        offsets.append(abs(model.forward(sequences).mean().item()))
    assert offsets[0] > 1 and offsets[1] < offsets[0] / 3
