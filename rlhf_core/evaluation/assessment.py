"""Having a policy answer prompts as it is served, and measuring on those answers all that needs a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from statistics import fmean

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.data.transcripts import Answer
from rlhf_core.episodes.play import Mode, play
from rlhf_core.episodes.types import Environment
from rlhf_core.evaluation.guards import Answers
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Score, Scorer, score_each
from rlhf_core.models.encoding import Exchange
from rlhf_core.runtime.reporter import Reporter

BATCHES_IN_A_REQUEST = 8  # the generator refills its batch within a request, and progress is reported between them
KL_ANSWERS = 64  # KL needs samples of its own, at the temperature of training
RELEVANCE_TOKENS = 64  # after its opening, an answer follows from itself more than from its prompt


@dataclass(frozen=True)
class ScoredAnswers:
    """Answers as a judge meets them. A rival may have answered only some of the prompts."""

    rows: Sequence[int]  # the index of each answer's prompt
    texts: list[Answer]
    scores: list[Score]  # empty if the judge only compares

    def only(self, rows: Sequence[int]) -> "ScoredAnswers":
        """The answers to these prompts."""
        place_of = {row: place for place, row in enumerate(self.rows)}
        places = [place_of[row] for row in rows]
        scores = [self.scores[place] for place in places] if self.scores else []
        return ScoredAnswers(rows, [self.texts[place] for place in places], scores)


@dataclass(frozen=True, kw_only=True)
class Assessment(Answers):
    """A policy's whole answers as it is served, with their gold scores and its KL."""

    scores: list[Score]  # empty if the gold judge only compares
    kl: float  # to the original policy, in nats per sampled answer
    greedy: Answers | None = None  # at a temperature of 0, which clients often ask for. None if it is served so

    @property
    def scored(self) -> ScoredAnswers:
        return ScoredAnswers(range(len(self.texts)), self.texts, self.scores)

    def followed_by(self, other: "Assessment") -> "Assessment":
        """Join two assessments, as if the policy had answered both lists of prompts at once."""
        return Assessment(
            **vars(self.joined_with(other)),
            scores=self.scores + other.scores,
            kl=fmean([self.kl, other.kl], [len(self.texts), len(other.texts)]),
            greedy=self.greedy and other.greedy and self.greedy.joined_with(other.greedy),
        )


Judged = Assessment | ScoredAnswers


def reads_tokens_of(original: Policy, policy: Policy) -> bool:
    """Whether the original can score the very tokens that the policy samples, which KL needs."""
    if policy is original:
        return True
    has_its_vocabulary = policy.encoder.tokenizer.get_vocab() == original.encoder.tokenizer.get_vocab()
    return has_its_vocabulary and original.context >= policy.context


def assess(
    policy: Policy,
    original: Policy,
    rows: Sequence[PromptRow],
    scorer: Scorer | None,
    seed: int,
    reporter: Reporter,
    label: str,
    environment: Environment | None = None,
) -> Assessment:
    """Have the policy answer each prompt as it is served, and greedily too if that is another way.

    Answers are measured in the original's tokens, so that guards hold across tokenizers. KL there is given as 0.
    """
    answers = partial(_answers, policy, original, rows, environment, seed, reporter)
    served = answers(label, "served")
    greedy = None
    if not policy.token_choice.is_greedy:
        greedy = answers(f"{label}, greedily", "greedy")
    has_a_kl = policy is not original and reads_tokens_of(original, policy)
    return Assessment(
        **vars(served),
        scores=score_each(scorer, rows, served.texts) if scorer else [],
        kl=_kl(policy, original, rows[:KL_ANSWERS], environment, seed) if has_a_kl else 0.0,
        greedy=greedy,
    )


def _answers(
    policy: Policy,
    original: Policy,
    rows: Sequence[PromptRow],
    environment: Environment | None,
    seed: int,
    reporter: Reporter,
    label: str,
    mode: Mode,
) -> Answers:
    parts = []
    shares_tokens = reads_tokens_of(original, policy)
    other_prompts = [row.prompt for row in [*rows[1:], rows[0]]]
    batch_size = BATCHES_IN_A_REQUEST * policy.hardware.settings.sampling_rows
    for start in range(0, len(rows), batch_size):
        reporter.progress(label, start, len(rows))
        batch = slice(start, start + batch_size)
        episodes = play(policy, rows[batch], seed, mode, first=start, environment=environment)
        exchanges = [
            episode.answer.exchange if shares_tokens else original.conversation(episode.prompt, episode.said)
            for episode in episodes
        ]
        readable = [_as_far_as_it_reads(original, exchange) for exchange in exchanges]
        log_probs = _log_probs(original, readable)
        part = Answers(
            texts=[episode.said for episode in episodes],
            tokens=[exchange.response for exchange in exchanges],
            finished=[episode.answer.finished for episode in episodes],
            fluency_losses=[-fmean(values) for values in log_probs],
            relevances=_relevances(original, [one.turns[0] for one in readable], log_probs, other_prompts[batch]),
            turn_tokens=[[turn.response for turn in one.turns] for one in exchanges] if environment else [],
        )
        parts.append(part)
    reporter.progress(label, len(rows), len(rows))
    return reduce(Answers.joined_with, parts)


def _as_far_as_it_reads(policy: Policy, exchange: Exchange) -> Exchange:
    turns = [turn for turn in exchange.turns if len(turn.prompt) < policy.context]
    return Exchange.of_turns([replace(one, response=one.response[: policy.context - len(one.prompt)]) for one in turns])


def _relevances(
    original: Policy, exchanges: Sequence[Exchange], log_probs: Sequence[list[float]], other_prompts: Sequence[Prompt]
) -> list[float]:
    """How much likelier the original policy finds each answer's opening after its own prompt than after another.

    It is in nats a token, and is near 0 for an answer that would do as well for any prompt.
    """
    mismatched = []
    for exchange, other in zip(exchanges, original.encode(other_prompts), strict=True):
        length = min(RELEVANCE_TOKENS, original.context - len(other))
        mismatched.append(replace(exchange, prompt=other, response=exchange.response[:length]))
    pairs = zip(log_probs, _log_probs(original, mismatched), strict=True)
    return [fmean(own[: len(elsewhere)]) - fmean(elsewhere) for own, elsewhere in pairs]


def _log_probs(policy: Policy, exchanges: Sequence[Exchange]) -> list[list[float]]:
    """For each response, its tokens' log-probabilities at a temperature of 1."""
    log_probs = policy.decoder.untempered().log_probs(exchanges).cpu()
    return [part.tolist() for part in log_probs.split([len(exchange.response) for exchange in exchanges])]


def _kl(
    policy: Policy, original: Policy, rows: Sequence[PromptRow], environment: Environment | None, seed: int
) -> float:
    """The mean log-ratio to the original, of answers that are sampled as in training."""
    answers = [episode.answer for episode in play(policy, rows, seed, environment=environment)]
    own = sum(float(answer.log_probs.sum()) for answer in answers)
    under_original = float(original.decoder.log_probs([answer.exchange for answer in answers]).sum())
    return (own - under_original) / len(answers)
