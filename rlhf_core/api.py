"""Training and comparing models from Python, with no workspace, Prefect or MLflow.

Wherever data is taken, it may be a path, a pandas DataFrame or a `datasets.Dataset`. Prompts may also be a list of
strings or of conversations. Bad input raises `InputError`.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from rlhf_core.checks.rendering import check_rendering
from rlhf_core.checks.start import check_length_cap
from rlhf_core.data.in_memory import preferences_from
from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.settings import SplitSettings
from rlhf_core.data.splits.families import find_families
from rlhf_core.data.splits.sides import Side, Split, SplitPrompt, distinct_rows, extend_split
from rlhf_core.data.system_prompts import rows_with_default_system
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.environments.code import UsersCode
from rlhf_core.environments.environment import rows_to_play
from rlhf_core.errors import GateError, InputError
from rlhf_core.evaluation.rewards.evidence import Votes
from rlhf_core.evaluation.settings import GoldSettings
from rlhf_core.generation.policy import stored_sampling
from rlhf_core.judges.base import Scorer
from rlhf_core.judges.settings import FUNCTION, Automatic, FunctionJudge, JudgeSettings, ModelJudge
from rlhf_core.models.settings import PolicySettings, Sampling
from rlhf_core.models.storage.adapter_folders import as_plain_model
from rlhf_core.models.storage.source import ModelSource, note_gate_failures, read_notes
from rlhf_core.notebook.arguments import function_scorer, prompt_rows, validated
from rlhf_core.notebook.episodes import environment_in, require_trainable
from rlhf_core.notebook.folders import move_into_place, output_folder, temporary_workdir
from rlhf_core.notebook.models import LoadedPolicy, LoadedReward
from rlhf_core.notebook.sources import KnownModels, Model, contenders_in, source_of
from rlhf_core.notebook.tables import PolicyComparison, Preferences, RecordingReporter
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.recipe import Recipe, RewardSettings
from rlhf_core.rounds import lengths, start
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.runtime.console import ConsoleReporter, say
from rlhf_core.stages import measure, optimize
from rlhf_core.stages import reward as reward_stage
from rlhf_core.stages.compare import CompareInput, compare_policies
from rlhf_core.stages.gate import decide_gate

Keys = Mapping[str, Any] | None  # settings, named as in a recipe's YAML, such as {"device": "cpu"}


def read_preferences(data: object, **options: Any) -> Preferences:
    """Read votes in any layout that `rlhf data check` knows. `options` say how to read them, such as `columns`."""
    if isinstance(data, Preferences):
        if options:
            raise InputError(
                f"These votes are already read, so `{next(iter(options))}` cannot apply. Give their source."
            )
        return data
    reading = preferences_from(data, **options)
    return Preferences(reading.records, list(reading.remarks()))


def load_reward(model: str | Path, *, hardware: Keys = None, **options: Any) -> LoadedReward:
    """Load a reward model or a classifier. `options` say how it scores, such as `label` for a classifier's class."""
    return LoadedReward(validated(ModelJudge, {"model": str(model), **options}), _hardware(hardware))


def load_policy(model: str | Path, *, hardware: Keys = None) -> LoadedPolicy:
    """Load a causal language model from a folder or the Hub."""
    return LoadedPolicy(source_of(model), _hardware(hardware))


def train_reward(
    preferences: object,
    *,
    model: Model,
    output: str | Path,
    seed: int = 0,
    split: Keys = None,
    hardware: Keys = None,
    **keys: Any,
) -> LoadedReward:
    """Train a reward model on votes, measure it on votes that are held out, and save it in `output`.

    `model` is the encoder or decoder to start from. `keys` are settings of a recipe's `reward` section, such as
    `epochs`. A tenth of the prompts is held out, unless `split` says otherwise: `split={"heldout": 0.2}`.
    """
    base = source_of(model)
    settings = validated(RewardSettings, keys)
    if not settings.trains_a_model or settings.bonus or settings.kind != "scalar":
        raise InputError("`train_reward` trains a scalar model. For `from`, `judge`, `bonus` or `kind`, use a recipe.")
    setup = _setup(seed, hardware, reward=settings, split=validated(SplitSettings, split or {}))
    folder = output_folder(output, [base])
    comparisons = _comparisons(preferences)
    prompts = [PromptRow(comparison.prompt, comparison.extra) for comparison in comparisons]
    prompt_split = extend_split(
        earlier=Split(), pool=[], others=prompts, settings=setup.recipe.split, seed=setup.recipe.split_seed
    )
    # With no policy at hand, rewards are normalised and probed on some of the answers that were voted on.
    samples = Votes.of(prompt_split.select(comparisons, "train")).samples(start.SAMPLED_ANSWERS)
    sampled_prompts = [sample.row.prompt for sample in samples]
    typical = reward_stage.TypicalAnswers(sampled_prompts, [sample.response for sample in samples])
    given = reward_stage.RewardInput(
        role=reward_stage.SINGLE_MODEL, base=base, split=prompt_split, comparisons=comparisons, typical=typical
    )

    judge = ModelJudge(model=str(folder))
    with temporary_workdir(ConsoleReporter(), beside=folder) as workdir:
        if settings.is_ensemble:
            _train_ensemble(setup, given, workdir)
        else:
            reward_stage.train_reward(setup, given, workdir)
        move_into_place(as_plain_model(workdir.output, base, workdir.folder), folder, workdir)
        measure_input = measure.MeasureInput(setup.identify(judge), prompt_split, samples, comparisons)
        evidence = measure.measure_reward(setup, measure_input, workdir.reporter)

    lines = measure.summary_lines(evidence)
    decision = decide_gate(setup.recipe, evidence)
    if decision.refused:
        note_gate_failures(folder, decision.failures)
        lines.append(f"It fails the gate, so no policy will be trained on it: {'; '.join(decision.failures)}.")
        say(lines[-1])
    return LoadedReward(judge, setup.recipe.hardware, lines, evidence, decision.failures)


def train_policy(
    model: Model,
    *,
    output: str | Path,
    prompts: object = None,
    reward: object = None,
    preferences: object = None,
    environment: Keys = None,
    gate: Keys = None,
    seed: int = 0,
    hardware: Keys = None,
    **keys: Any,
) -> LoadedPolicy:
    """Train a policy to earn more reward on the prompts, and save its last step in `output`.

    `reward` is a reward model, its folder, a function of (prompts, responses), or a judge's settings as a dictionary.
    The algorithms `dpo` and `kto` take `preferences` instead of `prompts` and `reward`. `keys` are settings of a
    recipe's `optimize` and `policy` sections, such as `steps`. A reward model that fails the gate raises `GateError`;
    `gate` takes the settings of a recipe's `reward.gate`. With an `environment`, such as `{"tools": [function]}`, it
    trains on whole conversations, and needs no `reward` if the environment has its own.
    Nothing here checks that the answers got better: `compare` does that.
    """
    revision = keys.pop("revision", None)
    source = source_of(f"{model}@{revision}" if revision else model)
    policy_keys = {key: keys.pop(key) for key in PolicySettings.model_fields if key in keys}
    policy = validated(PolicySettings, {"model": str(source.folder), **policy_keys})
    settings = validated(OptimizeSettings, keys)
    world = environment_in(environment)
    if world:
        require_trainable(settings)
        reward = {"kind": "environment"} if reward is None and UsersCode(world).has_reward else reward
    _require_arguments(settings, {"prompts": prompts, "reward": reward, "preferences": preferences})
    if settings.unused_keys_note:
        say(f"Warning: {settings.unused_keys_note}")
    setup = _setup(seed, hardware, policy=policy, optimize=settings, environment=world)
    judge = None if reward is None else _judge(reward)
    reads = [source]
    if isinstance(judge, JudgeSettings) and judge.classifier:
        reads.append(source_of(judge.classifier))
    folder = output_folder(output, reads)

    comparisons = [] if preferences is None else _comparisons(preferences)
    rows = prompt_rows(prompts) if settings.is_online else [PromptRow(vote.prompt) for vote in comparisons]
    rows = rows_to_play(rows, world)
    prompt_split = Split(_assign_all_to(rows_with_default_system(rows, policy.system), "train"))
    reporter = RecordingReporter()
    with temporary_workdir(reporter, beside=folder) as workdir:
        result = _optimize(setup, prompt_split, judge, comparisons, gate, workdir)
        move_into_place(as_plain_model(result.folder, source, workdir.folder), folder, workdir)

    metrics = reporter.training_steps()
    lines = [f"{result.progress.step} steps of {settings.algorithm_name} from {source.name}."]
    for label, column in {"Reward": "proxy/reward", "KL": "policy/kl"}.items():
        if column in metrics:
            lines.append(f"{label}: {metrics[column].iloc[0]:z.2f} at first, {metrics[column].iloc[-1]:z.2f} at last.")
    return LoadedPolicy(source_of(output), setup.recipe.hardware, lines, metrics)


def _optimize(
    setup: Setup,
    split: Split,
    judge: JudgeSettings | Scorer | None,
    comparisons: Sequence[Comparison],
    gate: Keys,
    workdir: Workdir,
) -> optimize.Optimized:
    """Take a round's steps from its checks to the end of training: settle lengths, sample, pass the gate, and train."""
    model = setup.recipe.policy.model
    check_rendering(setup, model, [row.prompt for row in split.prompts])
    setup = lengths.settle_cap(setup, model, split.prompts, workdir)
    setup = lengths.settle_serving(setup, model, split.prompts, workdir)
    split = lengths.fit_prompts(setup, model, split)
    sample = start.sample_initial_answers(setup, model, start.sampled_prompts(setup, split), workdir)
    check_length_cap(setup, sample)
    if isinstance(judge, JudgeSettings) and judge.classifier:
        _pass_gate(setup, validated(RewardSettings, {"judge": judge, "gate": gate}), split, sample)
    given = optimize.OptimizeInput(
        start=model, original=model, split=split, sample=sample, reward=judge, comparisons=comparisons
    )
    return optimize.optimize(setup, given, workdir)


def _require_arguments(settings: OptimizeSettings, given: dict[str, object]) -> None:
    """Raise InputError unless `train_policy` has just the arguments that its algorithm learns from."""
    is_needed = {"prompts": settings.is_online, "reward": settings.needs_reward, "preferences": settings.reads_votes}
    if any((given[name] is not None) != needed for name, needed in is_needed.items()):
        needs = " and ".join(f"`{name}`" for name in is_needed if is_needed[name])
        takes_no = " or ".join(f"`{name}`" for name in is_needed if not is_needed[name])
        raise InputError(f"`{settings.algorithm_name}` needs {needs}, and takes no {takes_no}.")


def _pass_gate(setup: Setup, settings: RewardSettings, split: Split, sample: start.StartSample) -> None:
    """Raise GateError for a reward model that failed the gate when it was made, or that probes now show up."""
    assert settings.judge is not None
    setup = replace(setup, recipe=setup.recipe.model_copy(update={"reward": settings}))
    given = measure.MeasureInput(setup.identify(settings.judge), split, sample.to_probe, comparisons=None)
    with closing(ConsoleReporter()) as reporter:
        decision = decide_gate(setup.recipe, measure.measure_reward(setup, given, reporter))
    if decision.refused:
        raise GateError(f'{decision.message} To train on it anyway, pass `gate={{"enabled": False}}`.')


def compare(
    policies: Sequence[Model | Mapping[str, Any]],
    *,
    prompts: object,
    judge: object,
    environment: Keys = None,
    max_new_tokens: int | None = None,
    serving: Keys = None,
    allow_longer: bool = False,
    seed: int = 0,
    hardware: Keys = None,
) -> PolicyComparison:
    """Have each policy answer the prompts once, and the judge say who wins. Use prompts that none was trained on.

    `judge` is anything that `train_policy` takes as a reward, or the settings of a judge that only ranks answers.
    A dictionary among the policies, or a YAML file, is a rival: `{base_url, model}`, `{model, system}` or `{answers}`.
    The first policy is the baseline, against which others are checked for faults such as short or repeated answers.
    Each writes whole answers as its `generation_config.json` says, except for `max_new_tokens` and the keys of
    `serving`. A winner whose answers are longer must also win at equal length, unless `allow_longer` is set.
    With an `environment`, as `train_policy` takes it, they play whole conversations.
    """
    contenders = contenders_in(policies)
    sources = [one for one in contenders.values() if isinstance(one, ModelSource)]
    trained = [source for source in sources if read_notes(source.folder, "policy")]
    sampling = stored_sampling(trained[0]) if trained else Sampling()
    policy_keys = sampling.model_dump(include=set(PolicySettings.model_fields) - {"system"})  # each has its own
    policy_keys["serving"] = {"max_new_tokens": max_new_tokens, **(serving or {})}
    as_in_training = sampling.model_dump(include={"max_new_tokens", "temperature"}) if trained else {}  # for KL
    setup = _setup(
        seed,
        hardware,
        policy=validated(PolicySettings, {"model": next(iter(contenders)), **policy_keys}),
        optimize=validated(OptimizeSettings, as_in_training),
        gold=validated(GoldSettings, {"allow_longer": allow_longer}),
        environment=environment_in(environment),
    )
    setup = replace(setup, catalog=KnownModels(sources))
    rows = _assign_all_to(prompt_rows(prompts), "test")
    if environment is not None:  # a row's other columns may be all that sets its task apart
        rows = [replace(row, family=str(number)) for number, row in enumerate(rows)]
    named = _judge(judge)
    if isinstance(named, JudgeSettings):
        identified = setup.identify(named)
        loaded = setup.load_judge(identified)
        name = identified.name
    else:
        loaded = named
        name = getattr(judge, "__name__", "the function")
    given = CompareInput(
        models=list(contenders),
        split=Split(),
        prompts=rows,
        judge=loaded,
        judge_name=name,
        judge_description=name,
        judge_settings=named if isinstance(named, JudgeSettings) else None,
        rivals={name: one for name, one in contenders.items() if not isinstance(one, ModelSource)},
    )
    with temporary_workdir(ConsoleReporter()) as workdir:
        return PolicyComparison(compare_policies(setup, given, workdir))


def _setup(seed: int, hardware: Keys, **sections: Any) -> Setup:
    """Build the `Setup` that stages need, from a recipe that has only these sections, and say which device it uses.

    The recipe as a whole is not validated, since it has no files or rounds.
    """
    setup = Setup(Recipe.model_construct(name="notebook", seed=seed, hardware=_hardware(hardware), **sections))
    say(f"Device: {setup.hardware}.")
    return setup


def _hardware(keys: Keys) -> HardwareSettings:
    return validated(HardwareSettings, keys or {})


def _judge(given: object) -> JudgeSettings | Scorer:
    """The settings of a reward or a judge or, for a function, which has none, a scorer that calls it."""
    if isinstance(given, LoadedReward):
        return given.settings
    if isinstance(given, Mapping):
        return validated(cast("type[JudgeSettings]", Automatic), given)
    if isinstance(given, str) and FUNCTION.fullmatch(given):
        return FunctionJudge(function=given)
    if isinstance(given, str | Path):
        return ModelJudge(model=str(given))
    if callable(given):
        return function_scorer(given)
    raise InputError(f"A {type(given).__name__} cannot judge. Give a reward model, a function or the keys of a judge.")


def _comparisons(preferences: object) -> list[Comparison]:
    votes = read_preferences(preferences)
    say(repr(votes))
    return votes.comparisons


def _assign_all_to(rows: Sequence[PromptRow], side: Side) -> list[SplitPrompt]:
    """Put every distinct row in one part of a split, such as "train", as a prompt for policies to answer.

    Near-duplicates are marked as one family, which statistics count as one piece of evidence.
    """
    distinct = distinct_rows(rows)
    family_of = {}
    for number, family in enumerate(find_families(distinct)):
        for index in family:
            family_of[index] = str(number)
    return [
        SplitPrompt(row.prompt, row.extra, side=side, family=family_of[index], in_pool=True)
        for index, row in enumerate(distinct)
    ]


def _train_ensemble(setup: Setup, given: reward_stage.RewardInput, workdir: Workdir) -> None:
    """Train each model of the ensemble in a folder of its own, and combine them into `workdir.output`.

    A model's role says which criterion's votes it learns from, and with which seed.
    """
    reward_stage.require_criteria(setup.recipe, given.comparisons)
    members = []
    for number, role in enumerate(reward_stage.member_roles(setup.recipe)):
        folder = workdir.folder / f"member-{number}"
        (folder / "output").mkdir(parents=True)
        reward_stage.train_reward(
            setup, replace(given, role=role), replace(workdir, folder=folder, output=folder / "output")
        )
        members.append(source_of(as_plain_model(folder / "output", given.base, folder)))
    reward_stage.combine_members(setup, members, given.typical, workdir.output)
