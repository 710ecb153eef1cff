"""Trying a round's starting policy, its length cap and its judges, before time is spent on them."""

from rlhf_core.data.records import Message, as_messages
from rlhf_core.data.splits.sides import Split
from rlhf_core.data.transcripts import as_transcript
from rlhf_core.episodes.types import Outage
from rlhf_core.errors import InputError, PassingFault
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.judges.llm.kinds import llm_identity, try_reviser
from rlhf_core.judges.registry import try_judge
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.policy.settings import MOST_UNFINISHED
from rlhf_core.rounds.allowance import TRIAL_ANSWERS, share_calls
from rlhf_core.rounds.rivals import try_rival
from rlhf_core.rounds.setup import RoundPolicies, Setup
from rlhf_core.rounds.start import StartSample, answers_end, training_settings
from rlhf_core.rounds.texts import ptx_corpus, retention_text, suite_prompts
from rlhf_core.runtime.console import say


def require_policy(setup: Setup, source: ModelSource) -> None:
    """Open the model, to refuse one that cannot be trained as a policy."""
    gets_a_template = setup.recipe.sft is not None
    policy = Policy.load(source, setup.recipe.sampling, setup.hardware, template=gets_a_template, defer=True)
    policy.decoder.trunk.require_shardable()


def check_length_cap(setup: Setup, sample: StartSample) -> None:
    """If most answers hit the cap, refuse a penalty for that, or say that the default one is off."""
    recipe = setup.recipe
    settings = recipe.optimize
    allowed = MOST_UNFINISHED if settings.max_unfinished is None else settings.max_unfinished
    if sample.unfinished <= allowed or not settings.is_online:
        return
    cap = setup.sampling.max_new_tokens
    problem = f"{sample.unfinished:.0%} of the starting policy's answers hit the cap of {cap} tokens"
    if training_settings(recipe, sample).penalty_for_unfinished(sample.format):
        raise InputError(
            f"{problem}, and unfinished answers are penalised, so training would only teach terseness. Raise or "
            "remove `optimize.max_new_tokens`, or set `optimize.unfinished_penalty` to 0."
        )
    if settings.unfinished_penalty is None and answers_end(recipe.sampling, sample):
        say(
            f"  {problem}, so training sees only openings, and the penalty for unfinished answers is off. The test "
            "still judges whole answers. Without `optimize.max_new_tokens`, training sees those too."
        )


def try_judges_and_texts(setup: Setup, policies: RoundPolicies, split: Split, sample: StartSample) -> None:
    """Use once what the round needs later, so that a fault in it shows before time is spent."""
    recipe = setup.recipe
    answers = sample.answers[:TRIAL_ANSWERS]
    if recipe.gold.user:
        _try_golds_user(setup, sample)
    share_calls(setup, policies, split)
    retention_text(recipe)
    for name, suite in recipe.gold.suites.items():
        rows = suite_prompts(recipe, name, split)[:TRIAL_ANSWERS]
        score_each(setup.load_scorer(suite.judge), rows, answers[: len(rows)])
    ptx_corpus(recipe, split)
    for name, rival in recipe.gold.rivals.items():
        try_rival(setup, name, rival, split)

    bonus = recipe.reward.bonus.judge if recipe.reward.bonus else None
    named = [recipe.reward.judge, bonus, recipe.gold_judge, recipe.judges.get("gold.confirm.judge")]
    judges = [setup.identify(settings) for settings in named if settings and not settings.is_trained_in_round]
    distinct = {judge.identity: judge for judge in judges}
    for judge in distinct.values():
        loaded = setup.load_judge(judge)
        if isinstance(loaded, Scorer):  # a comparer's verdicts cost money or time, so it is only loaded
            score_each(loaded, sample.prompts[:TRIAL_ANSWERS], answers)


def _try_golds_user(setup: Setup, sample: StartSample) -> None:
    """Have it answer the first reply of one episode."""
    environment = setup.load_environment(for_gold=True)
    assert environment is not None
    row = sample.prompts[0]
    environment.begin([row], call_format=None)
    environment.hear({0: (*as_messages(row.prompt), Message("assistant", as_transcript(sample.answers[0]).replies[0]))})
    if isinstance(answer := environment.respond()[0], Outage):
        raise PassingFault(f"`gold.user` does not answer. {answer}")


def try_hosted_judges(setup: Setup) -> None:
    """Make one trial call to each hosted judge or reviser, unless the round has. Raise if one can never answer."""
    recipe = setup.recipe
    for settings in recipe.judges.values():
        if settings.asks_a_language_model:
            try_judge(settings, setup.judge_context(setup.identify(settings).identity))
    if recipe.revise:
        try_reviser(recipe.revise, setup.judge_context(llm_identity(recipe.revise, setup.catalog)))
