"""A reasoning model's reply: its reasoning, and then its answer.

Model families mark reasoning in different ways. Here a reply is always one text, `<think>…</think>` and the answer, and
the encoder translates that for the model.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Markers:
    """How one family of models opens and closes its reasoning."""

    opening: str
    closing: str
    inside: str = ""  # the space on either side of the reasoning
    after: str = ""  # what comes between the closing and the answer


THINK = Markers("<think>", "</think>", inside="\n", after="\n\n")
_NEW_MESSAGE = "<|start|>assistant"  # gpt-oss writes reasoning and answer as separate messages
CHANNELS = Markers("<|channel|>analysis<|message|>", "<|end|>", after=f"{_NEW_MESSAGE}<|channel|>final<|message|>")
MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<|channel>thought", "<channel|>", inside="\n"),  # Gemma 4
    Markers("<seed:think>", "</seed:think>"),  # Seed
    CHANNELS,
)
# The final channel may name a format, as in `<|channel|>final json<|message|>`.
_FINAL_HEADER = re.compile(r"\A<\|channel\|>final(?:[^<]|<\|constrain\|>){0,40}<\|message\|>")
_SIGNS_OF_A_MENTION = (" ", "`", '"', "'")  # what comes before a tag that a sentence only speaks of


@dataclass(frozen=True)
class Reply:
    """A reply in its two parts."""

    answer: str
    reasoning: str | None = None
    is_closed: bool = True  # False if the reasoning never ends, which leaves no answer

    @property
    def text(self) -> str:
        """The reply as one text, with any reasoning between `<think>` and `</think>`."""
        if self.reasoning is None:
            return self.answer
        if not self.is_closed:
            return f"{THINK.opening}\n{self.reasoning}"
        return f"{THINK.opening}\n{self.reasoning}\n{THINK.closing}\n\n{self.answer}"


def split_reply(text: str) -> Reply:
    """Separate the reasoning with which a reply starts from its answer.

    A closing `</think>` alone also ends reasoning, since some chat templates write the opening into the prompt.
    """
    start = text.lstrip()
    if start.startswith(CHANNELS.opening):
        return _split_channels(start)
    for markers in MARKERS:
        if start.startswith(markers.opening):
            reasoning, closing, rest = start.removeprefix(markers.opening).partition(markers.closing)
            return Reply(rest.lstrip(), reasoning.strip(), is_closed=bool(closing))
    reasoning, closing, rest = text.partition(THINK.closing)
    is_mentioned = reasoning.endswith(_SIGNS_OF_A_MENTION) and not rest.startswith("\n")
    if closing and THINK.opening not in reasoning and not is_mentioned:
        return Reply(rest.lstrip(), reasoning.strip())
    return Reply(_FINAL_HEADER.sub("", text))


def _split_channels(text: str) -> Reply:
    """Split a reply of gpt-oss, which may reason in several messages before it answers."""
    thoughts = []
    closing = ""
    while text.startswith(CHANNELS.opening):
        thought, closing, text = text.removeprefix(CHANNELS.opening).partition(CHANNELS.closing)
        thoughts.append(thought.strip())
        text = text.lstrip().removeprefix(_NEW_MESSAGE)
    return Reply(_FINAL_HEADER.sub("", text), "\n\n".join(thoughts), is_closed=bool(closing))


def without_reasoning(text: str) -> str:
    """A reply's answer alone. It is empty if the reasoning is never closed."""
    return split_reply(text).answer
