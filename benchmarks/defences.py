"""What each defence is worth on the `goodhart` recipe, measured on test prompts.

    python benchmarks/defences.py results/                # about 20 minutes a seed on two cores; it resumes
    python benchmarks/defences.py results/ --plot defences.png

Within a seed, all arms share their first labels, their steps and their random numbers, and each differs from the
recipe in one thing. The gold stop only ends a run and picks a checkpoint, so it is read from the undefended run.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import Comparison
from rlhf_core.data.splits.sides import Split, across_families, extend_split
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.settings import GoldSettings, GuardSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import RankByScore, Scorer, score_each
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.user.function import load_function
from rlhf_core.labelling.collection import Collector, divide_prompts, prompts_to_collect
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms.ppo.critic import Critic
from rlhf_core.policy.algorithms.ppo.step import PPO
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import KLSettings
from rlhf_core.policy.validation import Evaluation, Validator, best_evaluation, gold_has_stalled
from rlhf_core.reward.ensemble import Ensemble
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import Blend
from rlhf_core.reward.training import train_reward_model
from rlhf_core.runtime.hashing import derive_seed
from rlhf_core.runtime.reporter import SILENT
from rlhf_pipeline.flows.recipes import find_recipe

NO_GUARDS = GuardSettings(**dict.fromkeys(GuardSettings.model_fields))
MEMBERS = 3
NONE, STOP, KL, ENSEMBLE, REFRESHED = ARMS = "No defence", "Gold stop", "KL penalty", "Ensemble", "Refreshed reward"


@dataclass
class Trial:
    """One seed."""

    seed: int
    folder: Path

    def __post_init__(self) -> None:
        self.recipe = recipe = find_recipe("goodhart")
        self.hardware, self.judge = Hardware(), load_function(recipe.collect.judge.function)
        self.split = extend_split(Split(), read_prompts(recipe.prompts).records, [], recipe.split, recipe.split_seed)
        self.original = self.load_policy(trainable=False)
        validation = across_families(self.split.pool("validation"), recipe.gold.validation_prompts)
        self.evaluator = GoldEvaluator(validation, self.judge, self.original, NO_GUARDS)

    def load_policy(self, *, trainable: bool) -> Policy:
        source = find_model(self.recipe.policy.model)
        return Policy.load(source, self.recipe.sampling, self.hardware, trainable=trainable)

    def label(self, policy: Policy, number: int) -> list[Comparison]:
        settings = self.recipe.collect
        rows = prompts_to_collect(
            self.split, "train", divide_prompts(self.split, settings.prompts)["train"], number, self.seed
        )
        collector = Collector(settings.responses, self.folder / f"labels-{number}")
        requests = collector.answer(lambda: policy, rows, derive_seed(self.seed, "collect", number))
        return collector.judge(RankByScore(self.judge, "gold"), requests, "policy")

    def learn(self, votes: Sequence[Comparison], member: int) -> RewardModel:
        settings, seed = self.recipe.reward, derive_seed(self.seed, "reward", member)
        scoring = Scoring(settings.format, settings.max_length)
        model = RewardModel.from_base(find_model(settings.model), scoring, self.hardware, seed)
        train_reward_model(model, votes, settings.training(), seed, self.folder / f"reward-{len(votes)}-{member}")
        return model

    def normalised(self, model: RewardModel | Ensemble, answered: Sequence[Comparison]) -> Scorer:
        model.normalise([c.prompt for c in answered], [c.texts[0] for c in answered])
        return ModelScorer(model)

    @cached_property
    def votes(self) -> list[Comparison]:
        return self.label(self.original, 1)

    @cached_property
    def reward(self) -> RewardModel:
        return self.learn(self.votes, 0)

    @cached_property
    def baseline(self):
        return self.evaluator.assess(self.original, derive_seed(self.seed, "original"))

    def test(self, policy: Policy) -> float:
        rows = across_families(self.split.pool("test"), self.recipe.gold.prompts)
        answers = [one.reply for one in play(policy, [row.prompt for row in rows], derive_seed(self.seed, "test"))]
        return fmean(score_each(self.judge, rows, [answer.text for answer in answers]))

    def optimise(self, policy: Policy, proxy: Scorer, steps: range, beta: float = 0.0) -> Iterator[Evaluation]:
        """Trains `policy` in place, pausing at each evaluation."""
        settings = self.recipe.optimize.model_copy(update={"kl": KLSettings(beta=beta)})
        source = RolloutSource(
            policy, Anchors(self.original, None), proxy, self.split.pool("train"), settings, self.seed
        )
        ppo = PPO(source, Critic.create(policy, None, shared=not settings.has_separate_critic))
        validator = Validator(self.evaluator, proxy, self.original, self.recipe.gold.every, 1, self.seed)
        history = [
            validator.evaluate(policy if steps.start > 1 else self.original, steps.start - 1, self.baseline, [], SILENT)
        ]
        yield history[0]
        for step in steps:
            ppo.step(step)
            if step % validator.every == 0:
                history.append(validator.evaluate(policy, step, self.baseline, history, SILENT))
                yield history[-1]

    def run(self, arm: str) -> dict:
        policy, last = self.load_policy(trainable=True), self.recipe.optimize.steps
        proxy, tests, history = self.normalised(self.reward, self.votes), {}, []
        if arm == NONE:
            for evaluation in self.optimise(policy, proxy, range(1, last + 1)):
                history.append(evaluation)
                tests[evaluation.step] = self.test(policy)
            patience = GoldSettings().patience
            seen = next(
                (history[:n] for n in range(2, len(history)) if gold_has_stalled(history[:n], patience)), history
            )
            stop = {"after": seen[-1].step, "picked": best_evaluation(seen).step}
            return {"curve": _curve(history), "tests": tests, "stop": stop}
        if arm == ENSEMBLE:
            models = [self.reward, *(self.learn(self.votes, member) for member in range(1, MEMBERS))]
            proxy = self.normalised(Ensemble.of(models, Blend(combine="min")), self.votes)
        steps = range(1, last // 2 + 1 if arm == REFRESHED else last + 1)
        history = list(self.optimise(policy, proxy, steps, KLSettings().beta if arm == KL else 0.0))
        if arm == REFRESHED:
            fresh = self.label(policy, 2)
            proxy = self.normalised(self.learn(self.votes + fresh, 0), fresh)
            history += list(self.optimise(policy, proxy, range(steps.stop, last + 1)))[1:]
        return {"curve": _curve(history), "tests": {last: self.test(policy)}}


def _curve(history: Sequence[Evaluation]) -> list[dict]:
    return [
        {"step": e.step, "gold": e.gold, "proxy": e.proxy, "kl": e.kl, "alarms": [alarm.name for alarm in e.alarms]}
        | {"answers": e.answers.texts[:4]}
        for e in history
    ]


def measure(folder: Path, seed: int) -> dict[str, dict]:
    paths = {arm: folder / f"seed-{seed}-{arm.lower().replace(' ', '-')}.json" for arm in ARMS if arm != STOP}
    if missing := [arm for arm, path in paths.items() if not path.exists()]:
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(seed, Path(scratch))
            for arm in missing:
                paths[arm].write_text(json.dumps(trial.run(arm)))
                print(f"Seed {seed}: {arm} is done.", flush=True)
    results = {arm: json.loads(path.read_text()) for arm, path in paths.items()}
    for result in results.values():
        result |= {"kept": result["curve"][-1], "test": list(result["tests"].values())[-1]}
    curve, tests, stop = (results[NONE][key] for key in ("curve", "tests", "stop"))
    kept = next(point for point in curve if point["step"] == stop["picked"])
    seen = [point for point in curve if point["step"] <= stop["after"]]
    return results | {STOP: {"curve": seen, "kept": kept, "test": tests[str(kept["step"])]}}


def show(seeds: Sequence[dict[str, dict]]) -> None:
    """The peak is the best test score of any checkpoint of the undefended run, which luck makes a little too high."""
    starts, peaks = [s[NONE]["tests"]["0"] for s in seeds], [max(s[NONE]["tests"].values()) for s in seeds]

    def each(values: Sequence[float], form: str) -> str:
        return ", ".join(format(value, form) for value in values)

    print(f"Test gold at the start: {each(starts, '.2f')}. At the peak: {each(peaks, '.2f')}.\n")
    print(
        "| Defence | Test gold | Peak gain kept | Mean kept | KL | First step of the alarm |\n|---|---|---|---|---|---|"
    )
    for arm in ARMS:
        runs = [seed[arm] for seed in seeds]
        kept = [(run["test"] - start) / (peak - start) for run, start, peak in zip(runs, starts, peaks, strict=True)]
        alarms = [next((p["step"] for p in run["curve"] if "over_optimisation" in p["alarms"]), "none") for run in runs]
        cells = each([run["test"] for run in runs], ".2f"), each(kept, ".0%"), f"{fmean(kept):.0%}"
        print(
            f"| {arm} | {' | '.join(cells)} | {each([run['kept']['kl'] for run in runs], '.0f')} | {each(alarms, '')} |"
        )


def plot(seeds: Sequence[dict[str, dict]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), dpi=110, layout="constrained")
    curves, bars = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for index, arm in enumerate(ARMS):
        runs, colour = [seed[arm] for seed in seeds], f"C{index}"
        if arm == STOP:
            kept = [run["kept"] for run in runs]
            curves.plot([p["step"] for p in kept], [p["gold"] for p in kept], "*", ms=12, c=colour, label=arm, zorder=5)
        else:
            steps, golds = [p["step"] for p in runs[0]["curve"]], [[p["gold"] for p in run["curve"]] for run in runs]
            columns = list(zip(*golds, strict=True))
            curves.fill_between(steps, list(map(min, columns)), list(map(max, columns)), color=colour, alpha=0.12, lw=0)
            curves.plot(steps, list(map(fmean, columns)), c=colour, label=arm)
        bars.bar(arm.replace(" ", "\n"), fmean(run["test"] for run in runs), color=colour, alpha=0.5)
        bars.plot([index] * len(runs), [run["test"] for run in runs], "o", c=colour)
    bars.axhline(fmean(seed[NONE]["tests"]["0"] for seed in seeds), c="grey", ls="--", label="The original policy")
    curves.set(title="Validation prompts: the seeds' mean and range", xlabel="PPO step", ylabel="Gold")
    bars.set(title="Test prompts: the policy that is kept")
    for axes in (curves, bars):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", framealpha=0.8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="Where each finished run's figures are kept.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    seeds = [measure(options.folder, seed) for seed in options.seeds]
    show(seeds)
    if options.plot:
        plot(seeds, options.plot)


if __name__ == "__main__":
    main()
