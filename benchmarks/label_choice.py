"""Which way of choosing what to ask gives the better reward model, at the same budget of labels.

    for seed in 0 1 2; do rlhf run demo --set seed=$seed --set name=demo-$seed; done
    python benchmarks/label_choice.py demo-0 demo-1 demo-2

For each finished demo, its second round's collection is done again in each way. Round one's policy answers twice as
many training prompts as the budget, the judge labels those chosen, and a reward model is trained on round one's
votes and these, from the same seed. It is measured on that policy's answers to held-out prompts.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from rlhf_core.data.records import Comparison
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.rewards.accuracy import evaluate_scorer
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import RankByScore
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.registry import load_scorer
from rlhf_core.judges.settings import ModelJudge
from rlhf_core.labelling.collection import Collector, prompts_to_collect
from rlhf_core.labelling.selection import disagreement, most_worthwhile, proxy_gain
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.training import train_reward_model
from rlhf_core.runtime.hashing import derive_seed
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.data import load_comparisons, load_split
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog, resolve_model
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.recipes import find_recipe


def measure(workspace: Workspace, name: str, budget: int, folder: Path) -> dict[str, tuple[float, float]]:
    """For each way, the accuracy and the log loss."""
    recipe, registry, hardware = find_recipe("demo"), Registry(workspace), Hardware()
    first, second = Ledger(workspace, name).rounds()[:2]
    seed = registry.get(first.reward).origin.settings["seed"]
    split, earlier = load_split(registry, first.prompts), load_comparisons(registry, first.preferences)
    later = load_comparisons(registry, second.preferences)
    unseen = [c for c in split.select(later, "heldout") if c.responses[0].model == first.policy]
    policy, original = (
        Policy.load(resolve_model(registry, r), recipe.sampling, hardware) for r in (first.policy, first.original)
    )

    rows = prompts_to_collect(split, "train", 2 * budget, 3, seed)
    offered = Collector(recipe.collect.responses, folder).answer(lambda: policy, rows, derive_seed(seed, "offered"))
    before = Collector(1, folder).answer(lambda: original, rows, derive_seed(seed, "before"))
    proxy = load_scorer(ModelJudge(model=first.reward), JudgeContext(WorkspaceCatalog(registry), hardware, raw=True))
    chosen = {
        "random": offered[:budget],
        "disagreement": most_worthwhile(offered, disagreement(offered, [proxy]), budget),
        "proxy_gain": most_worthwhile(offered, proxy_gain(offered, [r.responses[0] for r in before], proxy), budget),
    }
    judge = RankByScore(load_scorer(recipe.collect.judge, JudgeContext(WorkspaceCatalog(registry), hardware)), "judge")
    results = {}
    for way, requests in chosen.items():
        new: list[Comparison] = Collector(recipe.collect.responses, folder / way).judge(judge, requests, first.policy)
        scoring = Scoring(recipe.reward.format, recipe.reward.max_length)
        model = RewardModel.from_base(resolve_model(registry, recipe.reward.model), scoring, hardware, seed)
        train_reward_model(model, split.select(earlier, "train") + new, recipe.reward.training(), seed, folder / way)
        report = evaluate_scorer(ModelScorer(model, raw=True), unseen, [split[c.prompt].family for c in unseen])
        print(f"{name}  {way:<13}{report}", flush=True)
        results[way] = report.accuracy.value, report.calibration.log_loss
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--budget", type=int, default=96, help="Prompts labelled.")
    parser.add_argument("--workspace")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [measure(Workspace.at(options.workspace), n, options.budget, Path(folder, n)) for n in options.names]
    for way in runs[0]:
        accuracy, loss = (statistics.fmean(run[way][index] for run in runs) for index in (0, 1))
        print(f"mean  {way:<13}{accuracy:.1%}; log loss {loss:.3f}")


if __name__ == "__main__":
    main()
