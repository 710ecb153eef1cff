"""An episode as text, which is how judges, guards, people and reports meet it, and how it is stored.

An answer is a plain text if the policy replied once to a prompt, and a transcript if an environment answered it.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Message, Response, in_one_text

# Why an episode ended: nothing more was said; it reached the limit on turns, on tokens or on a result's size; a call
# hung its environment; the chat template refused what the policy had written; or its environment was down.
Ending = Literal["done", "turns", "tokens", "result", "timeout", "refused", "outage"]


@dataclass(frozen=True)
class Transcript:
    """All that followed a prompt, up to the policy's last reply."""

    text: str  # that reply
    lead_up: tuple[Message, ...] = ()  # the turns before it
    ending: Ending = "done"
    reward: float | None = None  # the environment's own, if it gives one
    calls: int = 0  # of tools
    failed_calls: int = 0

    @property
    def replies(self) -> list[str]:
        """The policy's own turns."""
        return [*(message.content for message in self.lead_up if message.role == "assistant"), self.text]


Answer = str | Transcript


def as_transcript(answer: Answer) -> Transcript:
    return Transcript(answer) if isinstance(answer, str) else answer


def is_outage(answer: Answer) -> bool:
    """Whether the environment was down. That says nothing of the policy, so no judge's verdict on it counts."""
    return as_transcript(answer).ending == "outage"


def whole_text(answer: Answer) -> str:
    """Every turn in one text, for a judge that sets two answers to one prompt side by side."""
    return answer if isinstance(answer, str) else in_one_text(answer.lead_up, answer.text)


def shown(answer: Answer) -> str:
    """The same for a report, which also says what stopped an episode."""
    ending = as_transcript(answer).ending
    return whole_text(answer) + ("" if ending == "done" else f"\n\n[ended early: {ending}]")


def own_words(answer: Answer) -> str:
    """What the policy wrote, without its reasoning, and without what tools and users said."""
    return "\n\n".join(map(without_reasoning, as_transcript(answer).replies))


def own_length(answer: Answer) -> int:
    """How many characters the policy wrote."""
    return sum(map(len, as_transcript(answer).replies))


def without_any_reasoning(transcript: Transcript) -> Transcript:
    return replace(transcript, text=without_reasoning(transcript.text), lead_up=answers_alone(transcript.lead_up))


def answers_alone(turns: Sequence[Message]) -> tuple[Message, ...]:
    """The turns without the assistant's reasoning."""
    return tuple(
        replace(one, content=without_reasoning(one.content)) if one.role == "assistant" else one for one in turns
    )


def as_response(answer: Answer, model: str | None = None) -> Response:
    """The answer as a comparison holds it."""
    transcript = as_transcript(answer)
    return Response(transcript.text, model, transcript.lead_up)


def answer_in(response: Response) -> Answer:
    return Transcript(response.text, response.lead_up) if response.lead_up else response.text


def answers_as_json(answers: Sequence[Answer]) -> list[Any]:
    return [answer if isinstance(answer, str) else asdict(answer) for answer in answers]


def answers_from_json(stored: Sequence[Any]) -> list[Answer]:
    return [
        one
        if isinstance(one, str)
        else Transcript(**one | {"lead_up": tuple(Message(**turn) for turn in one["lead_up"])})
        for one in stored
    ]
