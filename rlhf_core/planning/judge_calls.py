"""The most that each judge is asked in a round and, for a language model, about how many tokens that is."""

import math
from dataclasses import dataclass

from rlhf_core.evaluation.promotion import CONFIRMING_LOOKS
from rlhf_core.judges.llm_settings import LanguageModel
from rlhf_core.judges.settings import JudgeCost, JudgeSettings
from rlhf_core.planning.forecast import Workload
from rlhf_core.planning.room import CHARACTERS_IN_A_TOKEN
from rlhf_core.recipe import Recipe

QUESTION_TOKENS = 180  # of our own wording and tags, around the standard and the texts that are judged


@dataclass(frozen=True)
class JudgeCalls:
    count: int
    unit: str
    tokens_read: int = 0  # by a language model, if answers reach their limits
    tokens_written: int | None = 0  # if its replies reach their cap. None if a hosted model is given none


def judge_calls(recipe: Recipe, work: Workload) -> dict[str, JudgeCalls]:
    """The calls of each judge, by what it is for. The test then has three policies: original, champion, candidate."""

    def calls(
        judge: JudgeSettings, *, answers: int, comparisons: int = 0, responses: int = 2, whole: bool
    ) -> JudgeCalls:
        answer_tokens = work.served_tokens if whole else work.answer_tokens
        return _with_tokens(judge, judge.cost(comparisons, responses, answers), work.prompt_tokens, answer_tokens)

    by_purpose = {}
    if collect := recipe.collect:
        answers = collect.prompts * collect.responses
        by_purpose["collect"] = calls(
            collect.judge, answers=answers, comparisons=collect.prompts, responses=collect.responses, whole=False
        )
    if revise := recipe.revise:  # each revision takes a critique and a rewrite, which reads the critique too
        count = 2 * revise.revisions * revise.prompts
        read = _tokens_around(revise) + work.prompt_tokens + work.answer_tokens + revise.max_tokens / 2
        by_purpose["revise"] = JudgeCalls(count, "calls", round(count * read), _most_written([(revise, count)]))
    rollout_answers = recipe.optimize.steps * recipe.optimize.batch_size
    if recipe.reward.judge:
        by_purpose["reward"] = calls(recipe.reward.judge, answers=rollout_answers, whole=False)
    if recipe.reward.bonus:
        by_purpose["bonus"] = calls(recipe.reward.bonus.judge, answers=rollout_answers, whole=False)
    for name, suite in recipe.gold.suites.items():
        by_purpose[f"suite {name}"] = calls(suite.judge, answers=3 * suite.prompts, whole=True)

    if gold := recipe.gold_judge:
        validated = min(work.validation_prompts, recipe.gold.validation_prompts or recipe.gold.prompts)
        evaluations = 0 if gold.asks_people else math.ceil(recipe.optimize.steps / recipe.gold.every) + 1
        tested = min(work.test_prompts, recipe.most_test_prompts)
        by_rivals = len(recipe.gold.rivals) * min(tested, recipe.gold.prompts)
        answers = (evaluations + 1) * validated + 3 * tested + by_rivals
        comparisons = evaluations * validated + 2 * tested + by_rivals
        by_purpose["gold"] = calls(gold, answers=answers, comparisons=comparisons, whole=True)
    for name, rival in recipe.gold.rivals.items():
        if isinstance(rival, LanguageModel):
            count = min(work.test_prompts, recipe.gold.prompts)
            read = round(count * work.prompt_tokens)
            by_purpose[f"rival {name}"] = JudgeCalls(count, "calls", read, _most_written([(rival, count)]))
    if confirm := recipe.gold.confirm:
        pairs = min(work.test_prompts, CONFIRMING_LOOKS[-1])
        by_purpose["confirm"] = calls(confirm.judge, answers=2 * pairs, comparisons=pairs, whole=True)
    return by_purpose


def _with_tokens(judge: JudgeSettings, cost: JudgeCost, prompt_tokens: float, answer_tokens: float) -> JudgeCalls:
    """The cost with its tokens. A sum of judges divides its calls among those of its parts that make any."""
    read = 0.0
    counts: list[tuple[LanguageModel, float]] = []
    for model in _language_models(judge):
        is_scorer = bool(model.calls_to_score)
        count = cost.count * model.calls_to_score / judge.calls_to_score if is_scorer else cost.count
        answers_in_a_call = 1 if is_scorer else 2
        read += count * (_tokens_around(model) + prompt_tokens + answers_in_a_call * answer_tokens)
        counts.append((model, count))
    return JudgeCalls(cost.count, cost.unit, round(read), _most_written(counts))


def _most_written(counts: list[tuple[LanguageModel, float]]) -> int | None:
    """The most tokens that these models write in that many calls each."""
    total = 0.0
    for model, count in counts:
        sent = model.request_fields
        cap = sent.get("max_completion_tokens", sent.get("max_tokens")) if model.base_url else model.max_tokens
        if not isinstance(cap, int):
            return None
        total += count * cap
    return round(total)


def _language_models(judge: JudgeSettings) -> list[LanguageModel]:
    if isinstance(judge, LanguageModel):
        return [judge]
    return [model for part in judge.part_judges.values() for model in _language_models(part)]


def _tokens_around(model: LanguageModel) -> float:
    """The tokens of a question, less those of the conversation and the answers."""
    standard = model.model_dump_json(include={"rubric", "principles", "criteria"})
    return QUESTION_TOKENS + len(standard) / CHARACTERS_IN_A_TOKEN
