"""Answers as they are served, against plain transformers."""

import json

import pytest
import torch
import transformers as hf

from rlhf_core.errors import InputError
from rlhf_core.generation.length_cap import serving_limit, training_cap
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.models.settings import Sampling, Serving
from rlhf_core.models.storage.finding import find_model
from tests import tiny

PROMPTS = [*tiny.prompts(5), "a", "the film is very very old"]
GREEDY_IN_NAME_ONLY = """
from rlhf_core.generation.generator import Generation, Generator

class Constant(Generator):
    def generate(self, request):
        return [Generation([6], [0.0], "length", 0) for _ in request.prompts]
"""


def plain_generate(folder, prompts, **options):
    """The tokens that transformers writes, for each prompt alone."""
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in prompts]
    return [tuple(model.generate(ids, **options)[0, ids.shape[1] :].tolist()) for ids in inputs]


def served_tokens(policy, prompts=PROMPTS, *, greedy=False):
    mode = "greedy" if greedy else "served"
    return [answer.exchange.response for answer in tiny.replies(policy, prompts, seed=0, mode=mode)]


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "mamba"])
@pytest.mark.parametrize("penalty", [None, 1.4])
def test_a_saved_policy_writes_in_plain_transformers_what_it_served(tmp_path, architecture, penalty):
    serving = {"max_new_tokens": 20, "repetition_penalty": penalty}
    policy = tiny.policy(architecture, max_new_tokens=2, temperature=0.5, serving=serving)
    policy.save(tmp_path)
    served = served_tokens(policy)
    assert served == plain_generate(tmp_path, PROMPTS)
    assert max(map(len, served)) > 2


def test_the_steps_that_a_gpu_replays_serve_the_same_answers():
    serving = {"max_new_tokens": 20, "repetition_penalty": 1.4, "temperature": 0.8, "top_k": 9, "top_p": 0.9}
    hardware = tiny.cpu(sampling_rows=4)
    hardware.fixed_shapes = True
    replayed = tiny.policy("llama", hardware=hardware, serving=serving)
    assert served_tokens(replayed) == served_tokens(tiny.policy("llama", serving=serving))


@pytest.mark.parametrize(
    "choice", [TokenChoice(0.7, 0.8, 0, 1.0), TokenChoice(1.5, 0.6, 12, 1.3), TokenChoice(1, 1, 3)]
)
def test_sampling_leaves_the_probabilities_that_transformers_does(choice):
    logits = 2 * torch.randn(50, 40, generator=torch.Generator().manual_seed(0))
    seen = torch.randint(40, (50, 6), generator=torch.Generator().manual_seed(1))
    steps = [
        hf.RepetitionPenaltyLogitsProcessor(float(choice.repetition_penalty)),
        hf.TemperatureLogitsWarper(float(choice.temperature)),
        hf.TopKLogitsWarper(choice.top_k or 40),
        hf.TopPLogitsWarper(choice.top_p),
    ]
    expected = hf.LogitsProcessorList(steps)(seen, logits.clone())
    is_seen = torch.zeros(50, 40, dtype=torch.bool).scatter(1, seen, True)
    torch.testing.assert_close(choice.adjust(logits, is_seen).softmax(-1), expected.softmax(-1))


@pytest.mark.parametrize(
    ("config", "serving", "expected"),
    [
        ({}, {}, TokenChoice()),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {}, TokenChoice(repetition_penalty=1.1)),  # no `do_sample`
        ({"do_sample": True, "top_p": 0.9}, {}, TokenChoice(1.0, 0.9, 50)),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 0}, TokenChoice()),
        ({}, {"temperature": 0.7, "top_k": 0}, TokenChoice(0.7, 1.0, 0)),
    ],
)
def test_what_the_recipe_leaves_out_is_as_transformers_runs_the_model(config, serving, expected):
    assert TokenChoice.of(Serving(**serving), config) == expected


def test_a_cut_of_the_softmax_with_no_temperature_is_refused():
    with pytest.raises(InputError, match="decodes greedily"):
        TokenChoice.of(Serving(top_p=0.9), {})


def test_an_option_that_was_not_tested_is_not_shipped(tmp_path, capsys):
    model = tiny.model()
    model.generation_config.update(do_sample=True, temperature=0.6, min_p=0.2, no_repeat_ngram_size=2)
    source = find_model(str(tiny.save(tmp_path / "base", model)))
    Policy.load(source, Sampling(), tiny.cpu()).save(tmp_path / "saved")
    shipped = json.loads((tmp_path / "saved/generation_config.json").read_text())
    assert (shipped["do_sample"], shipped["temperature"], shipped["top_k"]) == (True, 0.6, 50)
    assert not {"min_p", "no_repeat_ngram_size"} & set(shipped)
    assert "min_p, no_repeat_ngram_size is not applied" in capsys.readouterr().err


def test_a_generator_that_knows_nothing_of_serving_is_not_asked_to_serve(tmp_path):
    (tmp_path / "constant.py").write_text(GREEDY_IN_NAME_ONLY)
    policy = tiny.policy(hardware=tiny.cpu(generator=f"{tmp_path}/constant.py:Constant"))
    assert tiny.replies(policy, ["a"], seed=0)[0].exchange.response == (6,)
    assert served_tokens(policy) == served_tokens(tiny.policy())


def test_an_answer_may_use_all_the_context_that_its_own_prompt_leaves():
    policy = tiny.policy(serving={"max_new_tokens": 60})
    policy.stop_tokens = []
    assert list(map(len, served_tokens(policy, ["a", "old " * 100]))) == [60, 128 - 101]
    with pytest.raises(InputError, match="A prompt has 201 tokens, and the model reads 128"):
        tiny.replies(policy, ["old " * 200], seed=0, mode="served")


def ending_with_chance(chance):
    """A chat model whose every token is the end with this chance, and else any of 500 words."""
    words = [f"w{number}" for number in range(500)]
    model = tiny.model(vocab_size=506, n_positions=4096, tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(torch.eye(32)[0])
        model.lm_head.weight[:, 0] = (
            torch.tensor([0, 0, chance, 0, 0, 0, *[(1 - chance) / 500] * 500]).clamp(1e-12).log()
        )
    sampling = Sampling(serving={"temperature": 1, "top_k": 0})
    return Policy(model, tiny.tokenizer(words, chat=True), sampling, tiny.cpu())


@pytest.mark.parametrize("mean_length", [20, 200])
def test_the_caps_follow_the_policys_answers(mean_length):
    policy = ending_with_chance(1 / mean_length)
    prompts = policy.encode(["w1"] * 64)
    nine_in_ten = 2.3 * mean_length  # of a geometric distribution
    assert training_cap(policy, prompts, seed=0) == pytest.approx(nine_in_ten, rel=0.4)
    assert serving_limit(policy, prompts, seed=0) == pytest.approx(max(256, 1.5 * nine_in_ten), rel=0.4)


def test_answers_that_loop_do_not_drive_the_limit_up():
    policy = ending_with_chance(1e-9)
    policy.token_choice = TokenChoice()
    assert serving_limit(policy, policy.encode(["w1"] * 4), seed=0) == 384
