"""Collecting preferences: a policy answers prompts several times, and a judge ranks the answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf_core.data.records import Comparison, Prompt, PromptRow, with_criterion
from rlhf_core.data.splits.sides import Split
from rlhf_core.data.transcripts import answer_in, as_response
from rlhf_core.errors import RlhfError
from rlhf_core.judges.base import RankByScore, Request, Scorer, without_outages
from rlhf_core.judges.kind import Judge
from rlhf_core.judges.settings import CollectSettings, ModelJudge
from rlhf_core.labelling.collection import Answering, Collector, divide_prompts, prompts_to_collect
from rlhf_core.labelling.people import People
from rlhf_core.labelling.records import item_key
from rlhf_core.labelling.selection import disagreement, most_worthwhile, proxy_gain
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.runtime.hashing import generator

MOST_SELECTION_MODELS = 3


@dataclass(frozen=True)
class CollectInput:
    """What to collect.

    A round may already have votes, if it was interrupted and `collect.prompts` was then raised. It then only adds the
    missing ones: see `prompts_needed` and `voted_prompts`.
    """

    settings: CollectSettings  # its `prompts` is already lowered to fit the judge's `max_calls`
    reserve: int  # how many of the judge's calls are kept for evaluating the trained policy
    judge: Judge
    policy: ModelSource  # the one that answers
    original: str  # the name of the policy before any round
    split: Split
    selection_models: Sequence[str]  # earlier rounds' reward models, which choose the prompts that are worth a label
    prompts_needed: int  # `settings.prompts`, less those that the round has already collected
    voted_prompts: frozenset[Prompt]  # the prompts that already have a vote in this round
    answers_folder: Path  # kept outside the stage's folder, so that a change of judge reuses the answers


def selection_models(settings: CollectSettings, rewards: Sequence[str]) -> list[str]:
    """Of the earlier rounds' reward models, oldest first, those that choose which prompts are worth a label."""
    return [] if settings.choose == "random" else list(rewards[-MOST_SELECTION_MODELS:])


def collect(setup: Setup, given: CollectInput, workdir: Workdir) -> list[Comparison]:
    """Sample answers and have them ranked. Raises WaitingForLabels while people have yet to do so."""
    settings = given.settings
    assert setup.recipe.collect is not None
    if settings.prompts < setup.recipe.collect.prompts:
        workdir.reporter.say(
            f"  `max_calls` covers {settings.prompts:,} prompts, with {given.reserve:,} calls for gold."
        )
    judge = setup.load_labeller(given.judge, given.reserve)
    sampled = map(without_outages, _sample_answers(setup, given, workdir))
    requests = _choose_needed(setup, given, [request for request in sampled if len(request.responses) > 1])

    collector = Collector(settings.responses, workdir.folder, workdir.reporter)
    if isinstance(judge, People):
        comparisons = _ask_people(judge, collector, requests, given)
    else:
        comparer = RankByScore(judge, given.judge.name) if isinstance(judge, Scorer) else judge
        comparisons = collector.judge(comparer, requests, given.policy.identity)
    if not comparisons:
        raise RlhfError(
            f"The judge {given.judge.name} gave no vote on any of {len(requests)} prompts. If its verdicts were "
            f"unreadable, raise `max_tokens` or use a stronger model. Replies: {setup.call_log}."
        )
    if len(comparisons) < len(requests) and not isinstance(judge, People):
        workdir.reporter.say(f"  {len(requests) - len(comparisons):,} prompt(s) got no vote, and are left out.")
    whole = [replace(comparison, prompt=given.split.whole(comparison.prompt)) for comparison in comparisons]
    return [with_criterion(comparison, settings.criterion) for comparison in whole]


def _sample_answers(setup: Setup, given: CollectInput, workdir: Workdir) -> list[Request]:
    """Have the policy answer training prompts and then held-out ones.

    With selection models, more training prompts are answered than are wanted, and those most worth a label are kept.
    Held-out prompts are always taken at random, so that the reward model's accuracy is measured on typical ones.
    """
    recipe = setup.recipe
    settings = given.settings
    wanted = divide_prompts(given.split, settings.prompts)
    candidate_count = wanted["train"]
    if given.selection_models:
        candidate_count *= settings.oversample
    training = prompts_to_collect(given.split, "train", candidate_count, setup.round, recipe.seed)
    heldout = prompts_to_collect(given.split, "heldout", wanted["heldout"], setup.round, recipe.seed)
    answering = Answering(
        given.policy,
        setup.sampling,
        training + heldout,
        settings.responses,
        setup.seed("collect"),
        given.answers_folder,
        settings.balance_lengths,
    )
    requests = setup.run(answering, workdir, environment=setup.load_environment())
    if not given.selection_models:
        return requests
    candidates = requests[:candidate_count]
    worth = _worth_of_a_label(setup, given, training, candidates, workdir)
    return most_worthwhile(candidates, worth, wanted["train"]) + requests[candidate_count:]


def _worth_of_a_label(
    setup: Setup, given: CollectInput, rows: Sequence[PromptRow], candidates: Sequence[Request], workdir: Workdir
) -> Sequence[float]:
    """For each candidate, how much a vote on it would teach, by the measure that `collect.choose` names.

    `disagreement` is how likely the selection models are to rank its answers differently. `proxy_gain` is how far the
    newest of them rates its answers above the original policy's, which is where a reward is most likely exploited.
    """
    if given.settings.choose == "disagreement":
        # The chance that an answer wins comes from raw scores, whose gaps are log-odds.
        committee = [setup.load_scorer(ModelJudge(model=name), raw=True) for name in given.selection_models]
        return disagreement(candidates, committee)
    original = setup.catalog.resolve(given.original)
    answering = Answering(original, setup.sampling, rows, 1, setup.seed("gain"), given.answers_folder)
    answered = setup.run(answering, workdir, environment=setup.load_environment())
    original_answers = [request.answers[0] for request in answered]
    proxy = setup.load_scorer(ModelJudge(model=given.selection_models[-1]))
    return proxy_gain(candidates, original_answers, proxy)


def _choose_needed(setup: Setup, given: CollectInput, requests: list[Request]) -> list[Request]:
    """Choose `prompts_needed` of the requests at random, among those whose prompts have no vote in this round yet.

    If every prompt has one, choose among them all.
    """
    unvoted = [request for request in requests if given.split.whole(request.prompt) not in given.voted_prompts]
    candidates = unvoted or requests
    shuffled = generator(setup.seed("more")).permutation(len(candidates))
    return [candidates[index] for index in sorted(shuffled[: given.prompts_needed])]


def _ask_people(people: People, collector: Collector, requests: list[Request], given: CollectInput) -> list[Comparison]:
    """Return every vote that people have given in this round under its rubric, once the requests have enough.

    Votes on other answers exist if the recipe changed while people were labelling. That work is kept. So is that of
    excluded people: it is withdrawn when the votes are gathered, and can then be counted again in any later round.
    """
    requests = _reuse_voted_answers(requests, people.queue.labelled(people.batch))
    people.compare(requests, collector.reporter)

    # The queue is read again, since votes could arrive until `compare` closed the batch.
    labelled = people.queue.labelled(people.batch, with_excluded=True)
    comparisons = []
    for request in requests:
        if comparison := labelled.pop(item_key(request), None):
            responses = tuple(as_response(answer, given.policy.identity) for answer in request.answers)
            comparisons.append(Comparison(request.prompt, responses, comparison.votes, request.row))
    return comparisons + [other for other in labelled.values() if given.split.whole(other.prompt) in given.split]


def _reuse_voted_answers(requests: list[Request], voted: dict[str, Comparison]) -> list[Request]:
    """Where people have already voted on older answers to a request's prompt, put those in place of its new ones.

    So nobody is asked about one prompt twice. `voted` holds the items that have a vote, by their `item_key`.
    """
    request_keys = {item_key(request) for request in requests}
    older_answers = {
        comparison.prompt: list(map(answer_in, comparison.responses))
        for key, comparison in voted.items()
        if key not in request_keys
    }
    updated = []
    for request in requests:
        if item_key(request) not in voted and request.prompt in older_answers:
            request = Request.of(request.prompt, older_answers.pop(request.prompt), request.row)
        updated.append(request)
    return updated
