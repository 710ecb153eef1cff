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
FINAL_CHANNEL = "<|channel|>final<|message|>"  # gpt-oss starts its answer with this
MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<|channel>thought", "<channel|>", inside="\n"),  # Gemma 4
    Markers("<seed:think>", "</seed:think>"),  # Seed
    Markers("<|channel|>analysis<|message|>", "<|end|>", after=f"<|start|>assistant{FINAL_CHANNEL}"),  # gpt-oss
)
_BEFORE_THE_ANSWER = re.compile(rf"\s*(?:<\|start\|>assistant)?(?:{re.escape(FINAL_CHANNEL)})?")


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
    for markers in MARKERS:
        if start.startswith(markers.opening):
            reasoning, closing, rest = start.removeprefix(markers.opening).partition(markers.closing)
            return Reply(_BEFORE_THE_ANSWER.sub("", rest, count=1), reasoning.strip(), is_closed=bool(closing))
    reasoning, closing, rest = text.partition(THINK.closing)
    if closing and THINK.opening not in reasoning:
        return Reply(rest.lstrip(), reasoning.strip())
    return Reply(text.removeprefix(FINAL_CHANNEL))


def without_reasoning(text: str) -> str:
    """A reply's answer alone. It is empty if the reasoning is never closed."""
    return split_reply(text).answer
