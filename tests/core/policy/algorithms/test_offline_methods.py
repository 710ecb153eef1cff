"""SFT, DPO, rejection sampling and the language-modelling mix, against plain loops over a plain transformers model."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, Message, PromptRow, Response, Vote
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Request
from rlhf_core.judges.implicit import ImplicitReward
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms.dpo.step import DPO
from rlhf_core.policy.algorithms.sft import SFT, FineTuning
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.rollout import Anchors, Bonus
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.runtime.reporter import SILENT
from tests import tiny
from tests.core.policy.test_loop import Recording
from tests.core.policy.training import Scoring, make_dpo, make_ppo, make_sft, make_validator

WORDS = tiny.tokenizer()


def ids(text):
    return WORDS(text, add_special_tokens=False)["input_ids"]


def log_probability(model, before, after):
    tokens = torch.tensor(ids(before) + ids(after))
    return -cross_entropy(
        model(tokens[None]).logits[0, -len(ids(after)) - 1 : -1], tokens[-len(ids(after)) :], reduction="sum"
    )


def assert_same_step(method, plain, loss, name="policy/loss", scale=1.0):
    """The gradients that step 1 hands to its optimiser."""
    gradients = []
    method.optimiser.step = lambda rate: gradients.extend(p.grad for p in method.optimiser.parameters) or 0.0
    assert method.step(1).metrics[name] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(
        gradients, list(torch.autograd.grad(scale * loss, list(plain.parameters()))), atol=1e-4, rtol=1e-3
    )


def test_sft_learns_the_assistants_tokens_and_no_others():
    policy = tiny.policy("llama", chat=True, trainable=True, temperature=0.5, hardware=tiny.cpu(micro_batch_tokens=18))
    turns = Message("user", "the film"), Message("assistant", "is good"), Message("user", "so")
    exchanges = [
        policy.exchange(turns[:1], "is good"),
        policy.exchange(turns, "very very old"),
        policy.exchange("a", "bad"),
    ]
    plain, first = tiny.model("llama"), "<s> user the film <end> assistant"
    parts = [(first, "is good <end>"), (f"{first} is good <end> user so <end> assistant", "very very old <end>")]
    loss = -sum(log_probability(plain, *part) for part in [*parts, ("<s> user a <end> assistant", "bad <end>")]) / 9
    assert_same_step(SFT(policy, OptimizeSettings(batch_size=3), 0, exchanges), plain, loss)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_dpo_matches_a_plain_derivation_with_ties_and_split_votes(architecture):
    def comparison(prompt, texts, *rankings):
        return Comparison(prompt, tuple(map(Response, texts)), tuple(map(Vote, rankings)))

    votes = [
        comparison("the old film is", [" good", " so bad", " a"], (0, 1, 1)),
        comparison("a", [" red", " very blue"], (0, 1), (0, 1), (1, 0)),
    ]
    policy = tiny.policy(architecture, trainable=True, temperature=2, hardware=tiny.cpu(micro_batch_tokens=9))
    plain, reference = tiny.model(architecture), tiny.model(architecture, seed=1)

    def pair(prompt, first, second, share):
        a, b = (
            log_probability(plain, f"<s> {prompt}", f"{text} </s>")
            - log_probability(reference, f"<s> {prompt}", f"{text} </s>")
            for text in (first, second)
        )
        return -share * logsigmoid(0.3 * (a - b)) - (1 - share) * logsigmoid(0.3 * (b - a))

    ranked = [pair("the old film is", *row) for row in [("good", "so bad", 1), ("good", "a", 1), ("so bad", "a", 0.5)]]
    loss = (sum(ranked) / 3 + pair("a", "red", "very blue", 2 / 3)) / 2
    settings = OptimizeSettings(algorithm="dpo", batch_size=5, dpo={"beta": 0.3})
    assert_same_step(DPO(OfflineSource(policy, tiny.policy(architecture, seed=1), votes, settings, 0)), plain, loss)


def test_rejection_sampling_learns_each_prompts_best_answer():
    method, plain = make_ppo(algorithm="rejection-sampling", batch_size=32), tiny.model()
    rollout, terms, tokens = method.source.roll(1), [], 0
    for start in range(0, 32, 4):
        if len(set(scores := rollout.proxy[start : start + 4])) > 1:
            best = rollout.exchanges[start + scores.index(max(scores))]
            terms.append(log_probability(plain, WORDS.decode(best.prompt), WORDS.decode(best.response)))
            tokens += len(best.response)
    assert 1 < len(terms) < 8
    assert_same_step(method, plain, -sum(terms) / tokens)


def test_ptx_adds_the_language_modelling_gradient_and_limits_forgetting():
    text, ptx = [PromptRow("the old book is red")], {"source": "unused", "coefficient": 0.3}
    method, plain = (
        make_ppo(algorithm="rloo", epochs=1, reward=Scoring(lambda text: 0.0), ptx=ptx, kl={"beta": 0}),
        tiny.model(),
    )
    method.corpus = windows = method.policy.windows(text, 99, 99)
    assert_same_step(method, plain, -log_probability(plain, "<s>", text[0].prompt) / 5, "policy/ptx_loss", 0.3)

    def kept(**options):
        (ppo := make_ppo(learning_rate=0.01, **options)).corpus = windows
        for number in range(1, 5):
            ppo.step(number)
        return ppo.policy.decoder.log_probs(windows).mean()

    assert kept(ptx=ptx) > kept() + 1


MAKERS = {
    "sft": make_sft,
    "dpo": make_dpo,
    "rejection-sampling": lambda **options: make_ppo(algorithm="rejection-sampling", **options | {"batch_size": 32}),
}


@pytest.mark.parametrize("method", MAKERS)
def test_it_learns_and_a_resumed_run_equals_an_unbroken_one(tmp_path, method):
    def run(folder, reporter):
        objective = MAKERS[method](steps=10, checkpoint_every=3, ptx={"source": "unused", "coefficient": 0.01})
        objective.corpus = objective.policy.windows(list(map(PromptRow, tiny.prompts(9))), 4, 99)
        train(objective, objective.settings, None, Checkpoints(tmp_path / folder), reporter)
        return objective

    with pytest.raises(KeyboardInterrupt):
        run("broken", Recording(5))
    resumed, whole = run("broken", Recording()), run("whole", Recording())
    torch.testing.assert_close(
        *(run.policy.model.state_dict() | run.state() for run in (resumed, whole)), atol=0, rtol=0
    )
    after, before = (
        " ".join(a.text for a in tiny.replies(policy, tiny.prompts(99), 0)) for policy in (whole.policy, tiny.policy())
    )
    assert after.count("good") / len(after) > 1.5 * before.count("good") / len(before)


def test_the_implicit_reward_is_beta_times_the_log_ratio():
    judge = ImplicitReward(tiny.policy(temperature=0.5), tiny.policy(seed=1), 0.2)
    first, second, again = judge.score([Request("the film", (" is good", " bad", " is good"))])
    trained, other = (log_probability(tiny.model(seed=seed), "<s> the film", "is good </s>").item() for seed in (0, 1))
    assert first == again == pytest.approx(0.2 * (trained - other), abs=1e-4) and second != first
    assert len(set(judge.score([Request("a", (" so" * 20 + " good", " so" * 20 + " bad"))]))) == 2  # past the cap of 8


def test_grpo_with_no_reference_runs_none_and_gold_still_holds_it_to_its_budget(tmp_path):
    method = make_ppo(algorithm="grpo", grpo={"reference": False}, steps=50, kl_budget=1, batch_size=32)
    validator, method.source = make_validator(method), replace(method.source, anchors=Anchors(None, None))
    progress = train(method, method.settings, validator, Checkpoints(tmp_path), seen := Recording())
    assert "KL budget" in progress.stopped and progress.evaluations[-2].kl < 1 <= progress.evaluations[-1].kl
    assert ("policy/kl", 1) not in seen.values and seen.values["policy/beta", 1] == 0


def test_a_bonus_is_added_to_the_score_and_kept_out_of_the_proxy():
    source = make_ppo().source
    plain, extra = source.roll(1), replace(source, bonus=Bonus(Scoring(len), 0.1)).roll(1)
    assert extra.proxy == plain.proxy
    assert (extra.scores - plain.scores).tolist() == pytest.approx([0.1 * len(a.text) for a in plain.answers], abs=1e-5)


@pytest.mark.parametrize(
    ("chat", "text", "tokens"),
    [(True, "", "<end>"), (True, "a so red", "a so red <end>"), (False, " a", "a </s>"), (False, " a blue", "a blue")],
)
def test_a_written_answer_ends_as_a_sampled_one_would(chat, text, tokens):
    policy = tiny.policy(chat=chat, max_new_tokens=3, stop_after=("blue",))
    assert policy.exchange("the film", text).response == tuple(ids(tokens))


def test_a_base_model_gets_a_chat_template_and_learns_to_end_its_turn(tmp_path):
    base, rows = find_model(str(tiny.save(tmp_path / "base", tiny.model()))), tiny.prompts(64)
    shown, settings = (
        [AnsweredPrompt(prompt, response="very good") for prompt in rows],
        SftSettings(learning_rate=0.02, epochs=6),
    )
    steps = FineTuning(base, Sampling(max_new_tokens=8), settings, shown, [], 0, tmp_path)(tiny.cpu(), SILENT)
    tuned = Policy.load(
        find_model(str(Checkpoints(tmp_path).policy_folder(steps))),
        Sampling(max_new_tokens=8, temperature=0.1),
        tiny.cpu(),
    )
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": "So"},
    ]
    written = tuned.encoder.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert written == "<s>User:\nHi\n\nAssistant:\nYes</s>\n\nUser:\nSo\n\nAssistant:\n"
    assert tiny.replies(tuned, ["the red song"], 0)[0].exchange.response[-2:] == tuple(ids("good </s>"))
