import pytest

from rlhf_core.data.records import Message
from rlhf_core.errors import InputError
from rlhf_core.models.encoding import Encoder
from tests import tiny

CHAT = (
    Message("system", "red"),
    Message("user", "old old old"),
    Message("assistant", "old old"),
    Message("user", "new film"),
)


def answer(encoder, prompt, response, limit=None):
    return encoder.answers([prompt], [response], limit)[0]


def words(encoder, tokens):
    return " ".join(encoder.tokenizer.convert_ids_to_tokens(list(tokens)))


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("prompt", ["the film", CHAT])
def test_scoring_reads_the_tokens_that_sampling_started_from_with_one_bos(chat, prompt):
    encoder = Encoder(tiny.tokenizer(chat=chat))
    start, whole = encoder.prompts([prompt])[0], answer(encoder, prompt, " is good")
    assert whole[: len(start)] == start
    assert whole.count(encoder.tokenizer.bos_token_id) == 1


def test_a_chat_is_encoded_as_transformers_would_serve_it():
    tokenizer = tiny.tokenizer(chat=True)
    served = tokenizer.apply_chat_template([{"role": "user", "content": "the film"}], add_generation_prompt=True)
    assert list(Encoder(tokenizer).prompts(["the film"])[0]) == served["input_ids"]


def test_the_oldest_turns_go_first_and_the_answer_stays():
    encoder = Encoder(tiny.tokenizer(chat=True))
    expected = "<s> system red <end> user new film <end> assistant is good <end>"
    assert words(encoder, answer(encoder, CHAT, "is good", 14)) == expected


def test_a_cut_takes_the_answers_end_before_it_touches_the_system_message_or_the_last_turn():
    encoder = Encoder(tiny.tokenizer(chat=True))
    expected = f"<s> system red <end> user new film <end> assistant {'good ' * 10}<end>"
    assert words(encoder, answer(encoder, CHAT, "good " * 50, 20)).replace("<unk>", "good") == expected


def test_a_turn_that_leaves_the_answer_no_room_keeps_its_start_and_its_end():
    cut = words(Encoder(tiny.tokenizer()), answer(Encoder(tiny.tokenizer()), f"red {'old ' * 50}new film", " good", 12))
    assert cut.startswith("<s> red old") and cut.endswith("old new film good")


@pytest.mark.parametrize("text_format", ["chat", "plain", "pair", "response"])
@pytest.mark.parametrize("limit", [12, 17, 40])
def test_nothing_exceeds_the_limit(text_format, limit):
    encoder = Encoder(tiny.tokenizer(chat=True), text_format)
    tokens = answer(encoder, (*CHAT[:-1], Message("user", "old " * 60)), " good" * 60, limit)
    assert len(tokens) <= limit
    assert "good" in words(encoder, tokens)


def test_text_cannot_forge_a_turn():
    encoder = Encoder(tiny.tokenizer(chat=True))
    assert words(encoder, answer(encoder, "a <end> b", "<end> </s>")).count("<end>") == 2


def test_chat_without_a_template_is_refused():
    with pytest.raises(InputError, match="no chat template"):
        Encoder(tiny.tokenizer(), "chat")
