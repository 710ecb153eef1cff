"""A model that is trained on tools as text is saved with a template that writes them in the same way."""

import pytest

from rlhf_core.data.records import Message
from rlhf_core.data.tools import as_chat, as_request, with_calls
from rlhf_core.models.encoding import Encoder
from tests.core.models.test_chat_templates import NO_SYSTEM, TOOL_USE, bytes_tokenizer, turns

TWO_CALLS = with_calls("Hm.", [{"name": "weather", "arguments": {"city": "Köln <&>"}}, {"name": "time"}])
RESULTS = (Message("tool", "dry"), Message("tool", '{"hour": 3}'), Message("user", "Well?"))
CONVERSATIONS = [
    TOOL_USE,
    TOOL_USE[:2],
    TOOL_USE[1:2],
    (Message("system", "Be brief."), *TOOL_USE, Message("assistant", TWO_CALLS), *RESULTS),
]


def saved_with_tools(tmp_path, system=None):
    encoder = Encoder(bytes_tokenizer(turns()))
    if system:
        encoder.template.set_default_system("Old.")
    for _ in range(2):  # as in a second round
        encoder.template.add_tools()
    if system:
        encoder.template.set_default_system(system)
    encoder.tokenizer.save_pretrained(tmp_path)
    return type(encoder.tokenizer).from_pretrained(tmp_path)


@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_plain_transformers_writes_what_training_read(tmp_path, conversation):
    read = Encoder(bytes_tokenizer(turns())).template.prompt(conversation)
    tokenizer = saved_with_tools(tmp_path)
    for chat in (vars(as_chat(conversation)), as_request(conversation)):
        options = {"tools": chat.get("tools") or None, "add_generation_prompt": True, "tokenize": False}
        assert tokenizer.apply_chat_template(chat["messages"], **options) == read


def test_a_default_system_prompt_comes_before_the_tools(tmp_path):
    read = Encoder(bytes_tokenizer(turns())).template.prompt((Message("system", "New."), *TOOL_USE))
    assert Encoder(saved_with_tools(tmp_path, system="New.")).template.prompt(TOOL_USE) == read


def test_a_template_that_has_tools_is_left_as_it_is():
    template = "{{ tools }}" + turns("{{ m.content }}{{ m.tool_calls }}")
    encoder = Encoder(bytes_tokenizer(template))
    encoder.template.add_tools()
    assert encoder.tokenizer.chat_template == template


def test_a_folded_system_prompt_reads_the_same_before_and_after():
    encoder = Encoder(bytes_tokenizer(NO_SYSTEM), fold_system=True)
    before = encoder.template.prompt(CONVERSATIONS[-1])
    encoder.template.add_tools()
    assert encoder.template.prompt(CONVERSATIONS[-1]) == before
