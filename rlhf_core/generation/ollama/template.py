"""Writing a chat template again in Go's template language, which is the only one that Ollama takes.

Most templates put fixed texts before, between and after the turns. Those are read off a made-up conversation, and
checked on others. A template that does more, such as moving the system prompt to the last turn, is refused.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.records import Message
from rlhf_core.errors import InputError
from rlhf_core.models.chat_template import SOUGHT, ChatTemplate, TemplateRefusal


@dataclass(frozen=True)
class Frame:
    """The fixed texts of a template."""

    without_system: str  # before the first question, with any system prompt that the template gives by default
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    ending: str  # after the last question

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt as Ollama will write it from `as_go`."""
        first, *others = messages
        has_system = first.role == "system"
        text = self.before_system + first.content + self.after_system if has_system else self.without_system
        *earlier, last = others if has_system else messages
        for turn in earlier:
            text += turn.content + (self.after_reply if turn.role == "assistant" else self.before_reply)
        return text + last.content + self.ending

    def as_go(self) -> str:
        """Return the template. Each fixed text is a quoted string, so none can be taken for code."""
        text = {name: "{{ " + json.dumps(value, ensure_ascii=False) + " }}" for name, value in vars(self).items()}
        lines = [
            "{{- if .System }}" + text["before_system"] + "{{ .System }}" + text["after_system"],
            "{{- else }}" + text["without_system"],
            "{{- end }}",
            "{{- range $i, $turn := .Messages }}",
            "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + text["after_reply"] + "{{ end }}",
            '{{- else if ne .Role "system" }}{{ .Content }}',
            "{{- if $last }}" + text["ending"] + "{{ else }}" + text["before_reply"] + "{{ end }}",
            "{{- end }}",
            "{{- end }}",
        ]
        return "\n".join(lines)


def frame_of(template: ChatTemplate, name: str) -> Frame:
    """Return a template's fixed texts. Raise `InputError` if they are not all that it writes."""
    refusal = InputError(
        f"The chat template of {name} does more than put fixed texts between the turns, so it cannot be written for "
        "Ollama. Export without `--format`, and serve that folder with `rlhf serve`, vLLM or llama.cpp."
    )

    def fixed_texts(*roles: str) -> list[str]:
        texts = template.prompt(tuple(Message(role, SOUGHT) for role in roles)).split(SOUGHT)
        if len(texts) != len(roles) + 1:
            raise refusal
        return texts

    without_system, before_reply, after_reply, ending = fixed_texts("user", "assistant", "user")
    try:
        before_system, after_system, _ = fixed_texts("system", "user")
        openings = [(), ("system",)]
    except TemplateRefusal:  # it takes no system prompt, and Ollama cannot refuse one: that opens the first question
        before_system, after_system = without_system, "\n\n"
        openings = [()]
    frame = Frame(without_system, before_system, after_system, before_reply, after_reply, ending)
    for opening in openings:
        for replies in (0, 1, 3):
            roles = [*opening, *["user", "assistant"] * replies, "user"]
            messages = tuple(Message(role, f'It\'s turn {number}:\n\n"<é>"') for number, role in enumerate(roles))
            if frame.render(messages) != template.prompt(messages):
                raise refusal
    return frame
