import pytest

from rlhf_core.errors import InputError
from rlhf_core.generation.ollama.template import frame_of
from rlhf_core.models.encoding import Encoder
from tests import tiny

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}[assistant]"


def frame(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return frame_of(Encoder(tokenizer).template, "tiny")


def test_a_template_that_takes_no_system_prompt_gets_it_before_the_first_question():
    found = frame("{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + TURNS)
    assert (found.before_system, found.after_system, found.after_reply) == ("[user]", "\n\n", "[end][user]")


@pytest.mark.parametrize(
    "template",
    [
        TURNS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        TURNS.replace("in messages", "in messages[-4:]"),
        TURNS.replace("m.content", "m.content | tojson"),
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_that_does_more_than_join_turns_is_refused(template):
    with pytest.raises(InputError, match="cannot be written for Ollama"):
        frame(template)
