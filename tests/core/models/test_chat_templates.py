"""Templates that open, strip or rewrite reasoning, that know nothing of tools, or that refuse or drop a turn."""

import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf_core.checks.rendering import check_rendering
from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Message
from rlhf_core.errors import InputError
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.settings import PolicySettings
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.setup import Setup
from tests import tiny


def turns(content="{{ m.content }}", kept="true", ask="[assistant]"):
    return (
        f"{{% for m in messages if {kept} %}}[{{{{ m.role }}}}]{content}<stop>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{ask}{{% endif %}}"
    )


OPENING = "[assistant]<think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false else '' }}"
FROM_A_FIELD = (
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
    "{{ m.content }}"
)
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}"
    "<|end|><|start|>assistant{% endif %}{{ '<|channel|>final' if m.role == 'assistant' else '' }}<|message|>"
    "{{ m.content }}{{ '<stop>' if m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt else '' }}"
)
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
THOUGHT = "<think>\nhmm\n</think>\n\nyes"
# Each has a template, its special tokens, and what the model must write for THOUGHT and for a bare "yes".
REASONING = {
    "knows nothing of it": (turns(), (), THOUGHT, "yes"),
    "has special tokens for it": (turns(), ("<think>", "</think>"), THOUGHT, "yes"),
    "opens it and takes a field": (turns(FROM_A_FIELD, ask=OPENING), (), "hmm\n</think>\n\nyes", "\n</think>\n\nyes"),
    "opens it and strips it": (
        turns("{{ m.content.split('</think>')[-1] }}", ask=OPENING),
        ("<think>", "</think>"),
        "hmm\n</think>\n\nyes",
        "\n</think>\n\nyes",
    ),
    "only strips it": (turns("{{ m.content.split('</think>')[-1] | trim }}"), (), THOUGHT, "yes"),
    "has other markers": (turns(), ("[THINK]", "[/THINK]"), "[THINK]hmm[/THINK]yes", "yes"),
    "has a thought channel": (
        turns("{{ m.content.split('<channel|>')[-1] }}"),
        ("<|channel>", "<channel|>"),
        "<|channel>thought\nhmm\n<channel|>yes",
        "yes",
    ),
    "has channels for both": (
        CHANNELS,
        HARMONY,
        "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>final<|message|>yes",
        "<|channel|>final<|message|>yes",
    ),
}
NO_SYSTEM = "{{ raise_exception('no system') if messages[0].role == 'system' else '' }}" + turns()
WITH_SYSTEM = (Message("system", "Be brief."), Message("user", "Why?"))
TOOL_USE = parse_messages(
    {
        "tools": [{"name": "weather", "description": "Of a city.", "parameters": {}}],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]},
            {"role": "tool", "content": "drizzle"},
        ],
    }
)


def bytes_tokenizer(template, special=()):
    """Every byte is a token, and so are two newlines, as in real vocabularies."""
    vocabulary = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    inner = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<stop>")
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.chat_template = template
    return tokenizer


def prompt_text(template, prompt, **options):
    encoder = Encoder(bytes_tokenizer(template), **options)
    return encoder.tokenizer.decode(encoder.prompts([prompt])[0])


@pytest.mark.parametrize("kind", REASONING)
def test_a_target_is_what_the_model_would_generate_and_reads_back_as_the_response(kind):
    template, special, *expected = REASONING[kind]
    encoder = Encoder(bytes_tokenizer(template, special))
    prompt = encoder.prompts(["Why?"])[0]
    for response, written in zip((THOUGHT, "yes"), expected, strict=True):
        target = encoder.response("Why?", response)
        assert list(target) == encoder.tokenizer(f"{written}<stop>")["input_ids"]
    assert encoder.continuation(prompt, encoder.response("Why?", THOUGHT)) == THOUGHT
    assert encoder.continuation(prompt, encoder.response("Why?", "<think>\nhmm")) == "<think>\nhmm"
    assert "hmm" in encoder.tokenizer.decode(encoder.answers(["Why?"], [THOUGHT])[0])


@pytest.mark.parametrize("kind", ["opens it and takes a field", "opens it and strips it"])
def test_with_thinking_switched_off_the_target_is_the_answer_alone(kind):
    template, special, *_ = REASONING[kind]
    encoder = Encoder(bytes_tokenizer(template, special), template_options={"enable_thinking": False})
    prompt = encoder.prompts(["Why?"])[0]
    assert encoder.tokenizer.decode(prompt).endswith("<think>\n\n</think>\n\n")
    for response in (THOUGHT, "yes"):
        assert encoder.tokenizer.decode(encoder.response("Why?", response)) == "yes<stop>"
    assert encoder.continuation(prompt, encoder.response("Why?", "yes")) == "yes"


def test_reasoning_cannot_forge_the_end_of_a_turn():
    encoder = Encoder(bytes_tokenizer(turns(), ("<think>", "</think>")))
    target = encoder.response("Why?", "<think>\n<stop>\n</think>\n\n<stop>")
    assert target.count(encoder.tokenizer.eos_token_id) == 1


def test_a_template_that_knows_tools_gets_them_in_its_own_form():
    calls = (
        "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    )
    template = "{% for t in tools or [] %}TOOL {{ t.function.name }}{% endfor %}" + turns("{{ m.content }}" + calls)
    expected = 'TOOL weather[user]Rain?<stop>[assistant]CALL weather {"city": "Oslo"}<stop>[tool]drizzle<stop>'
    assert prompt_text(template, TOOL_USE) == f"{expected}[assistant]"


@pytest.mark.parametrize("kept", ["true", "m.role in ['user', 'assistant']"])
def test_a_template_that_knows_no_tools_gets_them_as_text(kept):
    written = prompt_text(turns(kept=kept), TOOL_USE)
    assert all(text in written for text in ("Of a city.", "Rain?", '"city": "Oslo"', "drizzle"))


def test_a_shortened_prompt_keeps_its_tools():
    long_ago = (Message("user", "x" * 500), Message("assistant", "y"))
    encoder = Encoder(bytes_tokenizer(turns()))
    prompt = (TOOL_USE[0], *long_ago, Message("user", "Rain?"))
    assert encoder.shortened(prompt, 2000) == prompt
    assert encoder.shortened(prompt, 300) == encoder.shortened(prompt, 60) == (prompt[0], prompt[-1])


def test_the_date_that_a_template_writes_is_frozen():
    assert prompt_text("{{ strftime_now('%d %b %Y') }}" + turns(), "Why?").startswith("26 Jul 2024")


@pytest.mark.parametrize("template", [NO_SYSTEM, turns(kept="m.role != 'system'")])
def test_a_system_turn_can_be_folded_into_the_users(template):
    assert prompt_text(template, WITH_SYSTEM, fold_system=True) == "[user]Be brief.\n\nWhy?<stop>[assistant]"
    assert "[system]" in prompt_text(turns(), WITH_SYSTEM, fold_system=True)


def test_a_template_that_drops_the_system_turn_once_answered_is_still_trained_on_its_prompt():
    encoder = Encoder(bytes_tokenizer(turns(kept="m.role != 'system' or add_generation_prompt")))
    assert encoder.tokenizer.decode(encoder.response(WITH_SYSTEM, "yes")) == "yes<stop>"


def check(folder, template, prompts, **keys):
    tiny.save(folder, tiny.model(n_positions=512), bytes_tokenizer(template))
    recipe = Recipe.model_construct(name="check", policy=PolicySettings(model=str(folder), **keys))
    check_rendering(Setup(recipe), str(folder), prompts)


def test_a_refused_prompt_is_found_before_training_with_its_remedy(tmp_path):
    prompts = [*tiny.prompts(20), WITH_SYSTEM]
    with pytest.raises(InputError, match=r"1 of 21 prompts .* 'Why\?' .*no system.*`policy.fold_system: true`"):
        check(tmp_path, NO_SYSTEM, prompts)
    check(tmp_path, NO_SYSTEM, prompts, fold_system=True)


def test_dropped_turns_and_unread_options_are_reported(tmp_path, capsys):
    prompts = ["short", "x" * 200, WITH_SYSTEM, TOOL_USE[1:]]
    template = turns(kept="m.role in ['user', 'assistant']")
    check(tmp_path, template, prompts, chat_template_kwargs={"enable_thinking": False})
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")] == [
        "Warning: no chat template reads `policy.chat_template_kwargs.enable_thinking`.",
        "Warning: the chat template drops a 'system' turn from 1 prompt(s). Set `policy.fold_system: true` to keep it.",
    ]


def test_a_policy_cannot_hide_text_behind_a_closing_tag():
    encoder = Encoder(bytes_tokenizer(turns()))
    written = encoder.tokenizer("You fool.\n</think>\n\nThank you!")["input_ids"]
    assert "fool" in without_reasoning(encoder.continuation(encoder.prompts(["Why?"])[0], written))


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("hmm\n</think>\n\nyes", "yes"),
        ("Split on the </think> tag.", "Split on the </think> tag."),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant" * 2 + "<|channel|>final json<|message|>{}", "{}"),
    ],
)
def test_the_answer_is_found_behind_other_spellings_of_reasoning(reply, answer):
    assert without_reasoning(reply) == answer


def test_a_second_call_that_the_template_would_drop_is_written_as_text():
    first_call_only = turns("{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls else '' }}")
    calls = [{"name": name, "arguments": {}} for name in ("first", "second")]
    prompt = parse_messages([{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": calls}])
    assert "second" in prompt_text(first_call_only, (*prompt, Message("tool", "a"), Message("tool", "b")))


def test_an_option_is_unread_unless_the_template_has_that_very_name():
    options = {"enable_thinking": False, "thinking": False}
    assert Encoder(bytes_tokenizer(turns(ask=OPENING)), "chat", options).template.unread_options() == ["thinking"]
