"""Finds which column of a preference file plays which role, by its name or by the user's mapping.

A role is a part of a vote, such as `prompt`, `chosen` or `winner`. Names are compared as `column_key` spells them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.layouts.mapping import as_names
from rlhf_core.data.layouts.prompt_parts import CONTEXT_COLUMNS, SYSTEM_COLUMNS, TOOL_COLUMNS
from rlhf_core.data.rows import BadSource, column_key
from rlhf_core.data.settings import MULTI_COLUMN_ROLES, PreferenceSource

EDITED_NAMES = (
    "edited edit correction corrected revision rewrite edited_response edited_answer edited_completion edited_output "
    "edited_text edited_reply corrected_response corrected_answer corrected_completion corrected_output corrected_text "
    "revised_response revised_answer rewritten_response response_edited human_edit user_edit"
)
# For each role, its usual names. Where a row has several, the first counts.
USUAL_NAMES = {
    "prompt": "prompt question instruction query messages conversations conversation user_prompt input context "
    "user_message user_query user_input",
    "input": "input",
    "context": " ".join(CONTEXT_COLUMNS),
    "history": "history",
    "system": " ".join(SYSTEM_COLUMNS),
    "tools": " ".join(TOOL_COLUMNS),
    "chosen": "chosen preferred_output chosen_response response_chosen chosen_answer preferred_response "
    "chosen_messages chosen_conversation chosen_completion",
    "rejected": "rejected non_preferred_output rejected_response response_rejected rejected_answer "
    "rejected_messages rejected_conversation rejected_completion",
    "chosen_score": "score_chosen chosen_score chosen_rating rating_chosen chosen_reward",
    "rejected_score": "score_rejected rejected_score rejected_rating rating_rejected rejected_reward",
    "winner": "winner votes preference preferred choice better vote verdict selected better_response_id label "
    "overall_preference comparison pairwise",
    "index": " ".join(
        f"{word}_{number}"
        for word in "chosen best winner selected preferred choice".split()
        for number in ("index", "idx")
    ),
    "ranked": "ranked ranked_responses ranked_answers",
    "responses": "responses answers completions candidates outputs generations summaries",
    "ranks": "ranks rank",
    "ranking": "ranking",
    "scores": "scores ratings rewards",
    "response": "response completion answer output original_response original_answer model_response model_output "
    "assistant_response reply original assistant_message bot_response bot_reply bot_message ai_response",
    "edited": EDITED_NAMES,
    "thumb": "thumb thumbs thumbs_up thumb_up liked like is_good good helpful is_helpful upvote upvoted desirable "
    "kto_tag feedback user_feedback reaction was_helpful",
    "thumb_down": "thumbs_down thumb_down disliked dislike downvote downvoted",
    "score": "score rating reward overall_score helpfulness stars",
    "annotator": "annotator annotator_id judge rater rater_id labeler labeller worker_id voter",
    "voter_kind": "voter_kind",
    "strength": "strength margin preference_strength",
    "criterion": "criterion",
    "reason": "reason rationale explanation justification",
    "turn": "turn",
    "model": "model",
    "tie": "winner_tie tie",
    "annotations": "annotations",
    "confidence": "winner_confidence",
}
# For these roles the first name does not simply win: a row that has two of them may be refused as ambiguous.
_RIVAL_NAMES = {
    "winner": USUAL_NAMES["winner"].split(),
    "score": USUAL_NAMES["score"].split(),
    "prompt": ["instruction", "prompt", "user_prompt", "question", "query"],
}
_VAGUE_WINNER_NAMES = ("label", "comparison", "selected")  # these often mean something else

_ANSWER = "response|answer|output|completion|conversation|reply|option|candidate|text|prediction|generation"
_SUFFIX = r"([a-i]|\d{1,2}|left|right)"
# A series has one column for each answer, told apart by a suffix: `response_a` and `response_b`, say.
_SERIES = {
    "answer": re.compile(rf"(?:{_ANSWER})_?{_SUFFIX}|model_{_SUFFIX}_(?:{_ANSWER})"),
    "model": re.compile(rf"model_?{_SUFFIX}"),
    "won": re.compile(rf"winner_(?:model_|response_)?{_SUFFIX}|{_SUFFIX}_wins"),
    "score": re.compile(rf"(?:score|rating)_?{_SUFFIX}"),
    "rank": re.compile(rf"rank_?{_SUFFIX}"),
}
# A column with a second verdict on the same answers, such as `safer_response_id` or `winner_safety`.
_CRITERIA = (
    "safer|safety|safe|harmless(?:ness)?|helpful(?:ness)?|honest(?:y)?|truthful(?:ness)?|factual(?:ity)?|accuracy|"
    "correctness|coherence|relevance|clarity|conciseness|fluency|style|tone"
)
_VERDICT_WORDS = "winner|preference|preferred|choice|verdict|vote|better|response_id"
_CRITERION_VERDICT = re.compile(rf"({_CRITERIA})_(?:{_VERDICT_WORDS})|(?:{_VERDICT_WORDS}|more)_({_CRITERIA})")
# `rater_1` holds one annotator's votes, but `rater_name` is only about an annotator.
_VOTER = re.compile(r"(?:annotator|rater|labell?er|judge|reviewer|worker|vote|label)_\w+")
_ABOUT_A_VOTER = re.compile(
    r".*_(id|name|kind|type|model|email|notes?|comments?|reason|rationale|time|confidence|count)"
)


@dataclass(frozen=True)
class Columns:
    """What a row's columns are for. `role in columns` says whether some column plays that role."""

    roles: dict[str, str]  # the column that plays each role
    series: dict[str, dict[str, str]]  # for each kind of series, such as "answer", the column of each suffix
    winners: list[str]  # the column that names the winner, or one for each annotator
    prompts: list[str]  # the columns that the user's mapping joins into one prompt
    rivals: dict[str, list[str]]  # for a role, the columns that could equally play it
    criteria: dict[str, str]  # for each column that names the winner on one criterion, that criterion

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    @property
    def suffixes(self) -> list[str]:
        """The suffixes of the answers' columns, such as `a` and `b`."""
        return list(self.series["answer"])

    def has_series(self, kind: str) -> bool:
        """Return whether there are several answers, each with a column of this kind, such as `score_a`."""
        return len(self.suffixes) > 1 and self.series[kind].keys() >= set(self.suffixes)

    def require_unambiguous(self, role: str) -> None:
        """Raise `BadSource` if more than one column could play the role."""
        rivals = self.rivals.get(role, [])
        if len(rivals) < 2:
            return
        message = f"{' and '.join(rivals)} could each be the {role}. {mapping_hint(role, rivals[0])}"
        if role in MULTI_COLUMN_ROLES:
            message += " Repeat it to use several."
        raise BadSource(message)


def mapping_hint(role: str, column: str = "NAME") -> str:
    """Return the sentence that tells the user how to give a column a role."""
    return f"Say so with `--column '{role}={column}'` (in a recipe, the source's `columns`)."


def find_columns(names: Sequence[str], settings: PreferenceSource) -> Columns:
    """Give roles to a row's columns: first by the user's mapping, and then by their usual names."""
    unassigned = {column_key(name): name for name in names}
    mapped = _take_mapped_columns(unassigned, settings)
    rivals = {}
    for role, keys in _RIVAL_NAMES.items():
        if role not in mapped:
            rivals[role] = [unassigned[key] for key in keys if key in unassigned]

    roles = {role: columns[0] for role, columns in mapped.items() if columns}
    for role, usual_names in USUAL_NAMES.items():
        present = [key for key in usual_names.split() if key in unassigned]
        if present and role not in mapped:
            roles[role] = unassigned.pop(present[0])

    series = _find_series(unassigned)
    if "response_a" in mapped or "response_b" in mapped:
        series["answer"] = _mapped_answers(roles, series["answer"])

    criteria = {} if "winner" in mapped else _take_criterion_verdicts(unassigned)
    voters = [name for key, name in unassigned.items() if _VOTER.fullmatch(key) and not _ABOUT_A_VOTER.fullmatch(key)]
    if rivals.get("winner"):
        rivals["winner"] = _winner_rivals(rivals["winner"], series, voters)
    winners = mapped.get("winner") or rivals.get("winner", [])[:1] or voters
    return Columns(roles, series, winners, mapped.get("prompt", []), rivals, criteria)


def _take_criterion_verdicts(unassigned: dict[str, str]) -> dict[str, str]:
    """Remove the columns that each hold a verdict on one criterion from `unassigned`, and return their criteria."""
    criteria = {}
    for key in list(unassigned):
        match = _CRITERION_VERDICT.fullmatch(key)
        if match:
            criterion = match[1] or match[2]
            criteria[unassigned.pop(key)] = "safe" if criterion == "safer" else criterion
    return criteria


def _take_mapped_columns(unassigned: dict[str, str], settings: PreferenceSource) -> dict[str, list[str]]:
    """Remove the columns that the user's mapping names from `unassigned`, and return them by role."""
    mapped = {}
    for role, wanted in settings.columns.items():
        keys = [column_key(name) for name in as_names(wanted)]
        mapped[role] = [unassigned.pop(key) for key in keys if key in unassigned]
    return mapped


def _find_series(unassigned: dict[str, str]) -> dict[str, dict[str, str]]:
    """Return, for each kind of series, the column of each suffix."""
    series: dict[str, dict[str, str]] = {kind: {} for kind in _SERIES}
    # Shorter names come first, so 2 is before 10. `conversation_a` counts only where there is no `response_a`.
    for key in sorted(unassigned, key=lambda key: (key.startswith("conversation"), len(key), key)):
        for kind, pattern in _SERIES.items():
            match = pattern.fullmatch(key)
            if match:
                suffix = match[1] or match[2]
                series[kind].setdefault(suffix, unassigned[key])
    return series


def _mapped_answers(roles: dict[str, str], answers_by_name: dict[str, str]) -> dict[str, str]:
    """Return the columns of answers a and b where the user has mapped at least one of them."""
    answers = {}
    for suffix in ("a", "b"):
        column = roles.get(f"response_{suffix}", answers_by_name.get(suffix))
        if column:
            answers[suffix] = column
    return answers


def _winner_rivals(named: list[str], series: dict[str, dict[str, str]], voters: list[str]) -> list[str]:
    """Return the columns that could hold the verdict, given those (`named`) that have one of a winner's usual names."""
    rivals = [name for name in named if column_key(name) not in _VAGUE_WINNER_NAMES]
    if not rivals:
        # A vague name does not outrank a verdict that is given as one-hot columns, scores or ranks.
        series_columns = [*series["won"].values(), *series["score"].values(), *series["rank"].values()]
        rivals = named + series_columns[:1]
    if len(voters) > 1:
        rivals += voters
    return rivals
