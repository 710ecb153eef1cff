"""Best-of-n from the starting policy: what optimising the reward does to gold, for the price of some sampling."""

from dataclasses import asdict
from typing import cast

import numpy as np

from rlhf_core.data.splits import across_families
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.curves import BestOf, best_of_n
from rlhf_core.judges.base import Request, Scorer, score_requests
from rlhf_core.judges.settings import ImplicitJudge
from rlhf_core.labelling.collection import Collector
from rlhf_core.reports.curve_parts import describe_best_of
from rlhf_pipeline.tasks.contest import load_policy
from rlhf_pipeline.tasks.gold import resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, load_judge, proxy_settings
from rlhf_pipeline.tasks.stage import Stage, stage_task
from rlhf_pipeline.tasks.unseen import unseen_pool


@stage_task
def try_best_of(job: Job, basis: Basis, reward: str | None, holdout: str | None) -> list[BestOf]:
    """Empty unless the reward and gold both score freely."""
    recipe, gold, own = job.recipe, resolve_gold(job, holdout), job.recipe.gold.best_of
    if own is None or gold is None or not gold.judge.scores_freely:
        return []
    pool = unseen_pool(job, basis, "validation", reward)
    rows = across_families(pool.prompts, recipe.gold.best_of_prompts)
    proxy = identify(job.registry, proxy_settings(job, reward))
    if len(rows) < 2 or not proxy.scores_freely or isinstance(proxy.settings, ImplicitJudge):
        return []
    settings = {"answers": own.answers, "prompts": len(rows), "seed": recipe.seed}
    inputs = {"policy": basis.start, "prompts": basis.prompts, "gold": gold.judge.identity}
    inputs |= {"reward": proxy.identity} | pool.inputs
    stage = Stage(job, "try best-of-n", settings | {"sampling": recipe.sampling.model_dump(mode="json")}, inputs)
    if (run := stage.reusable_run()) and (result := run.result()):
        return [BestOf(**point) for point in result["points"]]
    with stage.open() as work:
        hardware = Hardware(recipe.hardware)
        policy = load_policy(job, basis.start, hardware)
        requests: list[Request] = Collector(own.answers, work.folder, work.reporter).answer(
            lambda: policy, rows, job.seed("best of")
        )
        judges = (cast(Scorer, load_judge(job, each, hardware, "gold")) for each in (proxy, gold.judge))
        scores = [np.array(score_requests(judge, requests)) for judge in judges]
        points = best_of_n(scores[0], scores[1], [row.family for row in rows])
        for point in points:
            work.reporter.metrics({"proxy/best_of_n": point.proxy, "gold/best_of_n": point.gold}, point.n)
        work.reporter.say(f"  {describe_best_of(points)}")
        work.run.store_result({"points": list(map(asdict, points))})
    return points
