"""Constitutional revision (Bai et al. 2022): a model criticises an answer by a principle, and then rewrites it."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.hashing import generator
from rlhf_core.judges.base import Request
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.questions import critique_question, rewriting_question, without_tags
from rlhf_core.judges.settings import ReviseSettings
from rlhf_core.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Revision:
    request: Request  # with the policy's one answer
    text: str
    reason: str  # the principles, each with its critique

    @property
    def changed(self) -> bool:
        return self.text.strip() != self.request.responses[0].strip()

    def demonstration(self, reviser: str) -> AnsweredPrompt:
        return AnsweredPrompt(
            self.request.prompt, {**self.request.row, "written_by_model": reviser}, response=self.text
        )

    def comparison(self, reviser: str, policy: str) -> Comparison:
        """The rewrite is taken to be better. No one has checked that, so the vote is the reviser's."""
        responses = Response(self.text, reviser), Response(self.request.responses[0], policy)
        vote = Vote((0, 1), "model", reviser, reason=self.reason)
        return Comparison(self.request.prompt, responses, (vote,), self.request.row)


def revise(
    requests: Sequence[Request], settings: ReviseSettings, asker: Asker, seed: int, reporter: Reporter = SILENT
) -> list[Revision]:
    """Each time by a principle drawn at random. An answer whose every rewrite was cut off or refused is left out."""
    current = [Revision(request, request.responses[0], "") for request in requests]

    def ask(questions: dict[int, str]) -> dict[int, str]:
        calls = {row: asker.call(question) for row, question in questions.items()}
        replies, _ = asker.ask(calls.values(), reporter)
        return {row: text for row, call in calls.items() if (text := without_tags(replies[call.key]))}

    for turn in range(settings.revisions):
        drawn = generator(seed, "principles", turn).integers(len(settings.principles), size=len(current))
        cases = [
            (settings.principles[at], own.request.prompt, own.text) for at, own in zip(drawn, current, strict=True)
        ]
        critiques = ask({row: critique_question(*case) for row, case in enumerate(cases)})
        for row, text in ask({row: rewriting_question(*cases[row], own) for row, own in critiques.items()}).items():
            own, (principle, _, before) = current[row], cases[row]
            space = before[: len(before) - len(before.lstrip())]  # a continuation keeps what joins it to its prompt
            current[row] = Revision(own.request, space + text, f"{own.reason}\n\n{principle}\n{critiques[row]}".strip())
    return [own for own in current if own.reason]
