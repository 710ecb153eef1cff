"""Best-of-n from the starting policy: what optimising the reward does to gold, for the price of some sampling.

The "proxy" is the reward that training will optimise, and "gold" is the independent judge.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from rlhf_core.data.splits.sides import SplitPrompt, across_families
from rlhf_core.evaluation.curves import BestOf, best_of_n
from rlhf_core.judges.base import score_requests
from rlhf_core.judges.kind import Judge
from rlhf_core.labelling.collection import Answering
from rlhf_core.recipe import Recipe
from rlhf_core.reports.curve_parts import describe_best_of
from rlhf_core.rounds.setup import Setup, Workdir


@dataclass(frozen=True)
class BestOfInput:
    policy: str  # the name of the policy that answers
    prompts: list[SplitPrompt]
    answers: int  # how many are sampled for each prompt, which is the largest n
    proxy: Judge
    gold: Judge


def plan_best_of(
    recipe: Recipe, policy: str, pool: Sequence[SplitPrompt], proxy: Judge, gold: Judge
) -> BestOfInput | None:
    """Choose the prompts for best-of-n.

    None if the recipe turns it off, there are too few prompts, or either judge cannot score answers cheaply.
    """
    prompts = across_families(pool, recipe.gold.best_of_prompts)
    is_cheap = gold.scores_freely and proxy.scores_freely and not proxy.settings.runs_a_policy
    if recipe.gold.best_of is None:
        return None
    if len(prompts) < 2 or not is_cheap:
        return None
    return BestOfInput(policy=policy, prompts=prompts, answers=recipe.gold.best_of.answers, proxy=proxy, gold=gold)


def try_best_of(setup: Setup, given: BestOfInput, workdir: Workdir) -> list[BestOf]:
    """For each n, the mean proxy and gold scores of the answer that the proxy likes best among n."""
    answering = Answering(
        policy=setup.catalog.resolve(given.policy),
        sampling=setup.sampling,
        rows=given.prompts,
        responses=given.answers,
        seed=setup.seed("best of"),
        folder=workdir.folder,
    )
    requests = setup.run_sharded(answering, workdir, environment=setup.load_environment())
    proxy = np.array(score_requests(setup.load_scorer(given.proxy.settings), requests), dtype=float)
    gold = np.array(score_requests(setup.load_scorer(given.gold.settings), requests), dtype=float)
    is_scored = np.isfinite(proxy + gold).all(axis=1)  # an abstention has become NaN, and its prompt is left out
    families = [row.family for row in compress(given.prompts, is_scored)]
    if len(families) < 2:
        return []
    points = best_of_n(proxy[is_scored], gold[is_scored], families)
    for point in points:
        workdir.reporter.metrics({"proxy/best_of_n": point.proxy, "gold/best_of_n": point.gold}, point.n)
    workdir.reporter.say(f"  {describe_best_of(points)}")
    return points
