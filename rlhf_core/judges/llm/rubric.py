"""Scores from a language model that says which of a list of criteria an answer meets."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.data.rows import take_column
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.judges.base import Request, Score, ScoresWithParts, one_by_one
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.critique import UNREADABLE_ANSWERS_TO_FAIL
from rlhf_core.judges.llm.questions import read_ticks, rubric_question
from rlhf_core.judges.llm_settings import RubricCriterion, RubricJudge
from rlhf_core.runtime.console import say

# What data sets call the two fields of a criterion.
TEXT_KEYS = ("text", "criterion", "description")
WEIGHT_KEYS = ("weight", "points")


@dataclass(frozen=True)
class RubricScorer:
    """Asks once about each answer. The criteria that the recipe gives are also parts: `criterion_1` and so on."""

    settings: RubricJudge
    asker: Asker

    def score(self, requests: Sequence[Request]) -> ScoresWithParts:
        """The judge abstains on an answer whose reply is unreadable."""
        rubrics = []
        calls = []
        for request in one_by_one(requests):
            criteria = criteria_for(self.settings, PromptRow(request.prompt, request.row))
            texts = [criterion.text for criterion in criteria]
            rubrics.append(criteria)
            calls.append(self.asker.call(rubric_question(texts, request.prompt, *request.responses)))
        replies = self.asker.ask(calls).by_key
        all_ticks = [read_ticks(replies[call.key], len(rubric)) for call, rubric in zip(calls, rubrics, strict=True)]

        unreadable = all_ticks.count(None)
        if unreadable == len(calls) >= UNREADABLE_ANSWERS_TO_FAIL:
            raise RlhfError(
                f"None of {len(replies)} replies of the judge {self.settings.model} ends in a verdict on each "
                f"criterion. Raise `max_tokens`, or use a stronger model. One ends: {replies[calls[0].key][-80:]!r}"
            )
        if unreadable:
            say(f"  The judge gave {unreadable} of {len(calls)} answers no readable verdict, so they are left out.")

        totals = [rubric_score(rubric, ticks) for rubric, ticks in zip(rubrics, all_ticks, strict=True)]
        parts = {}
        for index in range(len(self.settings.criteria)):
            parts[f"criterion_{index + 1}"] = [float(ticks[index]) if ticks else None for ticks in all_ticks]
        return ScoresWithParts(totals, parts)


def rubric_score(criteria: Sequence[RubricCriterion], ticks: Sequence[bool] | None) -> Score:
    """The weight of the criteria that are met, as a share of the most that can be earned. None with no ticks."""
    if ticks is None:
        return None
    weights = [criterion.weight for criterion in criteria]
    earned = sum(weight for weight, is_met in zip(weights, ticks, strict=True) if is_met)
    best = sum(weight for weight in weights if weight > 0)
    return earned / (best or -sum(weights) or 1.0)  # a list of faults alone scores from -1 to 0


def criteria_for(settings: RubricJudge, row: PromptRow) -> list[RubricCriterion]:
    """The recipe's criteria, and then the row's own. Raises InputError if those are malformed, or there are none."""
    criteria = list(settings.criteria)
    if settings.column is None:
        return criteria
    problem = f"The `rubric` judge cannot score the prompt {prompt_text(row.prompt)[:60]!r}"
    value = take_column(dict(row.extra), settings.column)
    try:
        criteria += [_criterion(item) for item in _items(value)]
    except ValidationError:
        raise InputError(
            f"{problem}: its `{settings.column}` is {value!r:.60}. Give a list of texts, or of objects with "
            "`criterion` and `points`."
        ) from None
    if not criteria:
        others = ", ".join(row.extra) or "none"
        raise InputError(f"{problem}: it has no `{settings.column}` (its other columns: {others}).")
    return criteria


def _items(value: Any) -> list[Any]:
    """The entries of a list. In a table's cell, that is JSON or one entry on each line."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str):
        return [line.strip() for line in value.splitlines() if line.strip()]
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _criterion(item: Any) -> RubricCriterion:
    if not isinstance(item, dict):
        return RubricCriterion.model_validate(item)
    text = next((item[key] for key in TEXT_KEYS if item.get(key)), None)
    weight = next((item[key] for key in WEIGHT_KEYS if item.get(key) is not None), 1.0)
    return RubricCriterion.model_validate({"text": text, "weight": weight})
