"""Which column plays which role, by its name or by the user's mapping."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.rows import Unclear, column_key
from rlhf_core.data.settings import SEVERAL, PreferenceSource

# For each role, its usual names. Where a row has several, the first counts.
NAMES = {
    "prompt": "prompt question instruction query messages conversations conversation user_prompt input context",
    "input": "input",
    "history": "history",
    "system": "system system_prompt",
    "chosen": "chosen preferred_output chosen_response response_chosen chosen_answer preferred_response",
    "rejected": "rejected non_preferred_output rejected_response response_rejected rejected_answer",
    "winner": "winner votes preference preferred choice better vote verdict selected better_response_id label "
    "overall_preference comparison pairwise",
    "ranked": "ranked ranked_responses ranked_answers",
    "responses": "responses answers completions candidates outputs generations",
    "ranks": "ranks rank",
    "ranking": "ranking",
    "scores": "scores ratings rewards",
    "response": "response completion answer output",
    "score": "score rating reward overall_score helpfulness",
    "annotator": "annotator annotator_id judge rater rater_id labeler labeller worker_id voter",
    "voter_kind": "voter_kind",
    "strength": "strength margin preference_strength",
    "criterion": "criterion",
    "reason": "reason rationale explanation justification",
    "turn": "turn",
    "model": "model",
    "tie": "winner_tie tie",
    "annotations": "annotations",
}
_ANSWER = "response|answer|output|completion|conversation|reply|option|candidate|text"
_SUFFIX = r"([a-i]|\d{1,2}|left|right)"
# Columns that come one for each answer, such as `response_a` and `model_a`.
_SERIES = {
    "answer": re.compile(rf"(?:{_ANSWER})_?{_SUFFIX}|model_{_SUFFIX}_(?:{_ANSWER})"),
    "model": re.compile(rf"model_?{_SUFFIX}"),
    "won": re.compile(rf"winner_(?:model_|response_)?{_SUFFIX}|{_SUFFIX}_wins"),
    "score": re.compile(rf"(?:score|rating)_?{_SUFFIX}"),
    "rank": re.compile(rf"rank_?{_SUFFIX}"),
}
_VOTER = re.compile(r"(?:annotator|rater|labell?er|judge|reviewer|worker|vote|label)_\w+")
_ABOUT_A_VOTER = re.compile(
    r".*_(id|name|kind|type|model|email|notes?|comments?|reason|rationale|time|confidence|count)"
)
_VAGUE = ("label", "comparison", "selected")  # names that often mean something else
_PROMPT_PARTS = ("instruction", "context", "prompt", "user_prompt", "question", "query")


@dataclass(frozen=True)
class Columns:
    roles: dict[str, str]
    series: dict[str, dict[str, str]]  # for each kind, the column of each suffix
    winners: list[str]  # one, or one for each annotator
    prompts: list[str]  # those that the mapping joins into one
    rivals: dict[str, list[str]]  # for a role, columns that could equally play it

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    @property
    def suffixes(self) -> list[str]:
        return list(self.series["answer"])

    def has_series(self, kind: str) -> bool:
        return len(self.suffixes) > 1 and self.series[kind].keys() >= set(self.suffixes)

    def require_clear(self, role: str, rivals: list[str] | None = None) -> None:
        if len(rivals := self.rivals.get(role, []) if rivals is None else rivals) > 1:
            several = " Repeat it to use several." * (role in SEVERAL)
            raise Unclear(f"{' and '.join(rivals)} could each be the {role}. {mapping_hint(role, rivals[0])}{several}")


def mapping_hint(role: str, column: str = "NAME") -> str:
    return f"Say so with `--column '{role}={column}'` (in a recipe, the source's `columns`)."


def find_columns(names: Sequence[str], settings: PreferenceSource) -> Columns:
    free = {column_key(name): name for name in names}
    mapped: dict[str, list[str]] = {}
    for role, wanted in settings.columns.items():
        keys = [column_key(name) for name in ([wanted] if isinstance(wanted, str) else wanted)]
        mapped[role] = [free.pop(key) for key in keys if key in free]
    roles = {role: columns[0] for role, columns in mapped.items() if columns}
    rivals = {
        role: [free[key] for key in keys if key in free]
        for role, keys in (
            ("winner", NAMES["winner"].split()),
            ("score", NAMES["score"].split()),
            ("prompt", _PROMPT_PARTS),
        )
        if role not in mapped
    }
    for role, usual in NAMES.items():
        if role not in mapped and (key := next((key for key in usual.split() if key in free), None)):
            roles[role] = free.pop(key)
    series: dict[str, dict[str, str]] = {kind: {} for kind in _SERIES}
    for key in sorted(free, key=lambda key: (key.startswith("conversation"), len(key), key)):
        for kind, pattern in _SERIES.items():
            if match := pattern.fullmatch(key):
                series[kind].setdefault(match[1] or match[2], free[key])
    if "response_a" in mapped or "response_b" in mapped:
        given = {side: roles[f"response_{side}"] for side in "ab" if f"response_{side}" in roles}
        series["answer"] = {side: column for side in "ab" if (column := given.get(side, series["answer"].get(side)))}
    voters = [name for key, name in free.items() if _VOTER.fullmatch(key) and not _ABOUT_A_VOTER.fullmatch(key)]
    if named := rivals.get("winner"):
        definite = [name for name in named if column_key(name) not in _VAGUE]
        others = [name for kind in ("won", "score", "rank") for name in series[kind].values()]
        rivals["winner"] = (definite or named + others[:1]) + voters * (len(voters) > 1)
    winners = mapped.get("winner") or rivals.get("winner", [])[:1] or voters
    return Columns(roles, series, winners, mapped.get("prompt", []), rivals)
