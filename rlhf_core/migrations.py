"""Bringing files that earlier releases stored up to today's formats, which docs/storage.md lists.

These work on plain data. What needs the MLflow store is in `artifacts/migrations.py`.
"""

from typing import Any

# A policy's checkpoint in formats 1 and 2: whole tensors, without the weights that `policy/` holds.
POLICY_STATE_FILE = "state.safetensors"
REWARD_CHECKPOINT_FILE = "training-1.safetensors"  # in format 1


def upgrade_notes(notes: dict[str, Any]) -> None:
    """Change a model's notes in place to what today's format would hold."""
    policy = notes.get("policy", {})
    reward = notes.get("reward", {})
    if reward:
        reward.setdefault("sees_reasoning", True)  # in format 1, a reward model read the whole reply
    if notes["format"] < 3:  # it held a limit on length even where nobody had asked for a cut
        if policy.get("max_prompt_tokens") == 512:
            policy["max_prompt_tokens"] = None
        if reward.get("max_length") in (512, 1024, 4096):  # the defaults, or an encoder's context
            reward["max_length"] = None


def judge_of_test(result: dict[str, Any]) -> str:
    """The name of a stored test's judge. Format 1 has it only at the start of the judge's description."""
    return result.get("judge") or result["round"]["gold"].partition(", ")[0]
