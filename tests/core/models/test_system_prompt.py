"""`policy.system`, which must hold wherever the saved model is run."""

import pytest
from transformers import AutoTokenizer

from rlhf_core import InputError
from rlhf_core.data.records import Message, as_dicts
from rlhf_core.generation.policy import Policy, encoder_for
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.catalog import ModelCatalog
from tests import tiny

ODD = 'Say "hi" {{ 1 }} {% raw %} #} \\n é 😀\nand <end> stop'
REFUSES_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"


def plainly(tokenizer, prompt):
    return tokenizer.apply_chat_template(as_dicts(prompt), tokenize=False, add_generation_prompt=True)


def test_plain_transformers_reads_a_bare_prompt_as_the_policy_read_it_with_its_system_prompt(tmp_path):
    policy = tiny.policy(chat=True, system=ODD)
    policy.save(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert plainly(saved, "a film") == policy.encoder.template.prompt(
        (Message("system", ODD), Message("user", "a film"))
    )
    own = (Message("system", "be red"), Message("user", "a film"))
    assert plainly(saved, own) == plainly(tiny.tokenizer(chat=True), own)

    def read_with(system):
        source = ModelCatalog().resolve(str(tmp_path))
        return Policy.load(source, Sampling(system=system), tiny.cpu()).encoder.template.prompt("a film")

    assert read_with(None) == plainly(saved, "a film")
    assert read_with("be red") == plainly(saved, own)
    assert read_with("") == plainly(tiny.tokenizer(chat=True), "a film")


def test_a_template_with_no_system_turn_gets_it_folded_in_and_plain_text_cannot_have_one():
    tokenizer = tiny.tokenizer()
    with pytest.raises(InputError, match=r"policy\.system"):
        encoder_for(tokenizer, Sampling(system="be red"))
    tokenizer.chat_template = REFUSES_SYSTEM + tiny.TEMPLATE
    encoder = encoder_for(tokenizer, Sampling(system="be red", fold_system=True))
    given = (Message("system", "be red"), Message("user", "a film"))
    assert plainly(tokenizer, "a film") == encoder.template.prompt(given) == "<s> user be red\n\na film <end> assistant"
