"""Collecting preferences: a policy answers prompts several times, and a judge ranks the answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf_core.data.records import Comparison, Prompt, PromptRow, with_criterion
from rlhf_core.data.splits import Split
from rlhf_core.errors import RlhfError
from rlhf_core.hashing import generator
from rlhf_core.judges.base import RankByScore, Request, Scorer
from rlhf_core.judges.registry import Judge
from rlhf_core.judges.settings import CollectSettings, ModelJudge
from rlhf_core.labelling.collection import Answering, Collector, divide_prompts, prompts_to_collect
from rlhf_core.labelling.people import People
from rlhf_core.labelling.queue import item_key
from rlhf_core.labelling.selection import disagreement, most_worthwhile, proxy_gain
from rlhf_core.models.source import ModelSource
from rlhf_core.stages.setup import Setup, Workdir


@dataclass(frozen=True)
class CollectInput:
    settings: CollectSettings  # with no more `prompts` than `max_calls` pays for
    reserve: int  # the judge's calls that are left for gold
    judge: Judge
    policy: ModelSource  # the one that answers
    original: str
    split: Split
    advisers: Sequence[str]  # earlier reward models, which say what is worth a label
    count: int  # prompts to ask about: fewer than `settings.prompts` if the round already has some votes
    asked: frozenset[Prompt]  # the prompts of those votes
    answers_folder: Path  # apart from the stage's folder, so that a change of judge draws no new answers


def collect(setup: Setup, given: CollectInput, workdir: Workdir) -> list[Comparison]:
    """Sample answers and have them ranked. Raises WaitingForLabels while people have yet to do so."""
    settings = given.settings
    assert setup.recipe.collect is not None
    if settings.prompts < setup.recipe.collect.prompts:
        workdir.reporter.say(
            f"  `max_calls` covers {settings.prompts:,} prompts, with {given.reserve:,} calls for gold."
        )
    judge = setup.load_labeller(given.judge, given.reserve)
    requests = _not_yet_asked(setup, given, _sample_answers(setup, given, workdir))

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
    return [with_criterion(comparison, settings.criterion) for comparison in comparisons]


def _sample_answers(setup: Setup, given: CollectInput, workdir: Workdir) -> list[Request]:
    """Answers to training prompts and then to held-out ones.

    With advisers, more training prompts are answered than are wanted, and the most worthwhile are kept. Held-out
    prompts are always taken at random, so that the gate measures on typical ones.
    """
    recipe = setup.recipe
    settings = given.settings
    wanted = divide_prompts(given.split, settings.prompts)
    offered = wanted["train"] * settings.oversample if given.advisers else wanted["train"]
    training = prompts_to_collect(given.split, "train", offered, setup.round, recipe.seed)
    heldout = prompts_to_collect(given.split, "heldout", wanted["heldout"], setup.round, recipe.seed)
    answering = Answering(
        given.policy,
        recipe.sampling,
        training + heldout,
        settings.responses,
        setup.seed("collect"),
        given.answers_folder,
        settings.balance_lengths,
    )
    requests = setup.run(answering, workdir)
    if not given.advisers:
        return requests
    candidates = requests[:offered]
    worth = _worth_of_a_label(setup, given, training, candidates, workdir)
    return most_worthwhile(candidates, worth, wanted["train"]) + requests[offered:]


def _worth_of_a_label(
    setup: Setup, given: CollectInput, rows: Sequence[PromptRow], candidates: Sequence[Request], workdir: Workdir
) -> Sequence[float]:
    """For each candidate, how much a vote on it would teach, by the measure that `collect.choose` names."""
    if given.settings.choose == "disagreement":
        committee = [setup.load_scorer(ModelJudge(model=adviser), raw=True) for adviser in given.advisers]
        return disagreement(candidates, committee)
    original = setup.catalog.resolve(given.original)
    answering = Answering(original, setup.recipe.sampling, rows, 1, setup.seed("gain"), given.answers_folder)
    original_answers = [request.responses[0] for request in setup.run(answering, workdir)]
    proxy = setup.load_scorer(ModelJudge(model=given.advisers[-1]))
    return proxy_gain(candidates, original_answers, proxy)


def _not_yet_asked(setup: Setup, given: CollectInput, requests: list[Request]) -> list[Request]:
    """A random `given.count` of the requests, on prompts that have no votes in this round unless all do."""
    new = [request for request in requests if request.prompt not in given.asked] or requests
    chosen = generator(setup.seed("more")).permutation(len(new))[: given.count]
    return [new[index] for index in sorted(chosen)]


def _ask_people(people: People, collector: Collector, requests: list[Request], given: CollectInput) -> list[Comparison]:
    """People's votes on the requests, with those that they gave under the round's earlier settings.

    A prompt that already has a vote on other answers gets those answers back, so that nobody labels it twice.
    """
    labelled = people.queue.labelled(people.batch)
    requested = set(map(item_key, requests))
    earlier_answers = {item.prompt: item.texts for key, item in labelled.items() if key not in requested}
    to_ask = []
    for request in requests:
        if item_key(request) not in labelled and request.prompt in earlier_answers:
            request = replace(request, responses=earlier_answers.pop(request.prompt))
        to_ask.append(request)

    comparisons = collector.judge(people, to_ask, given.policy.identity)
    asked = set(map(item_key, to_ask))
    labelled = people.queue.labelled(people.batch)
    return comparisons + [item for key, item in labelled.items() if key not in asked and item.prompt in given.split]
