"""Constitutional revision (Bai et al. 2022): a model criticises an answer by a principle, and then rewrites it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.reasoning import Reply, split_reply, without_reasoning
from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.judges.base import Request
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.questions import critique_question, rewriting_question, without_tags
from rlhf_core.judges.llm_settings import ReviseSettings
from rlhf_core.runtime.hashing import generator
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Revision:
    """One of the policy's answers, and what the reviser has made of it."""

    request: Request  # with the policy's one answer
    text: str  # the latest rewrite
    reason: str  # the principles, each with its critique; empty until there is a rewrite

    @property
    def changed(self) -> bool:
        """Whether the rewrite differs from the policy's answer by more than outer spaces."""
        return self.text.strip() != self.request.responses[0].strip()

    def shown(self, *, with_reasoning: bool) -> str:
        """What the reviser reads of the latest rewrite."""
        return self.text if with_reasoning else without_reasoning(self.text)

    def rewritten(self, text: str, principle: str, critique: str) -> Self:
        """This revision after one more rewrite."""
        # A plain continuation keeps the space that joins it to its prompt.
        leading_space = self.text.removesuffix(self.text.lstrip())
        earlier = split_reply(self.text)
        if earlier.reasoning is not None:  # the policy's reasoning stays, so that only the answers differ
            leading_space = ""
            text = Reply(text, earlier.reasoning).text
        reason = f"{self.reason}\n\n{principle}\n{critique}".strip()
        return type(self)(self.request, leading_space + text, reason)

    def demonstration(self, reviser: str) -> AnsweredPrompt:
        """The rewrite as an example for fine-tuning, marked as written by the model named `reviser`."""
        row = {**self.request.row, "written_by_model": reviser}
        return AnsweredPrompt(self.request.prompt, row, response=self.text)

    def comparison(self, reviser: str, policy: str) -> Comparison:
        """The rewrite preferred to the policy's answer. No one has checked that, so the vote is the reviser's."""
        rewrite = Response(self.text, reviser)
        original = Response(self.request.responses[0], policy)
        vote = Vote((0, 1), "model", reviser, reason=self.reason)
        return Comparison(self.request.prompt, (rewrite, original), (vote,), self.request.row)


def revise(
    requests: Sequence[Request], settings: ReviseSettings, asker: Asker, seed: int, reporter: Reporter = SILENT
) -> list[Revision]:
    """Rewrite each request's one answer `settings.revisions` times, each time by a principle drawn at random.

    An answer whose every rewrite was cut off or refused is left out.
    """
    revisions = [Revision(request, request.responses[0], "") for request in requests]
    for number in range(settings.revisions):
        drawn = generator(seed, "principles", number).integers(len(settings.principles), size=len(revisions))
        principles = [settings.principles[index] for index in drawn]
        revisions = _revise_once(revisions, principles, asker, reporter)
    return [revision for revision in revisions if revision.reason]


def _revise_once(
    revisions: Sequence[Revision], principles: Sequence[str], asker: Asker, reporter: Reporter
) -> list[Revision]:
    """Criticise and then rewrite each text by its principle. One stays as it was if either reply is empty."""
    shown = [revision.shown(with_reasoning=asker.settings.sees_reasoning) for revision in revisions]
    questions = {}
    for index, revision in enumerate(revisions):
        if shown[index] or not revision.text:  # reasoning that never ends leaves no answer to revise
            questions[index] = critique_question(principles[index], revision.request.prompt, shown[index])
    critiques = _ask(questions, asker, reporter)

    questions = {}
    for index, critique in critiques.items():
        revision = revisions[index]
        questions[index] = rewriting_question(principles[index], revision.request.prompt, shown[index], critique)
    rewrites = _ask(questions, asker, reporter)

    revised = list(revisions)
    for index, text in rewrites.items():
        revised[index] = revisions[index].rewritten(text, principles[index], critiques[index])
    return revised


def _ask(questions: dict[int, str], asker: Asker, reporter: Reporter) -> dict[int, str]:
    """The replies that are not empty, by the same keys as their questions."""
    calls = {index: asker.call(question) for index, question in questions.items()}
    replies = asker.ask(calls.values(), reporter).by_key
    texts = {index: without_tags(replies[call.key]) for index, call in calls.items()}
    return {index: text for index, text in texts.items() if text}
