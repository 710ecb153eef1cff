"""Whether Adam's eps of 1e-5, which suits PPO, slows SFT and DPO.

    python benchmarks/adam_eps.py PATH/hh_helpful/pairs.jsonl

distilgpt2 takes the same steps at the default learning rate with each eps, on the file's one-turn dialogues.
"""

import sys
from statistics import fmean

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison, as_messages
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms.dpo.step import DPO
from rlhf_core.policy.algorithms.sft import SFT
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.settings import OptimizeSettings, SftSettings

STEPS, BATCH = 16, 8


def load(*, trainable: bool) -> Policy:
    return Policy.load(
        find_model("distilbert/distilgpt2"), Sampling(max_new_tokens=32), Hardware(), trainable=trainable
    )


def fall_in_sft_loss(votes: list[Comparison], eps: float) -> float:
    """On held-out answers."""
    policy = load(trainable=True)
    exchanges = [policy.exchange(vote.prompt, vote.texts[0]) for vote in votes[: STEPS * BATCH + 32]]
    heldout, train = exchanges[:32], exchanges[32:]
    method = SFT(policy, SftSettings(batch_size=BATCH, adam_eps=eps).as_optimisation(len(train)), 0, train)
    before = float(policy.decoder.log_probs(heldout).mean())
    for step in range(1, STEPS + 1):
        method.step(step)
    return float(policy.decoder.log_probs(heldout).mean()) - before


def dpo_loss(votes: list[Comparison], eps: float) -> float:
    """In the second pass over the same pairs. It starts at 0.693."""
    settings = OptimizeSettings(algorithm="dpo", steps=STEPS, batch_size=BATCH, adam_eps=eps)
    method = DPO(
        OfflineSource(load(trainable=True), load(trainable=False), votes[: STEPS * BATCH // 4], settings, seed=0)
    )
    losses = [method.step(step).metrics["policy/loss"] for step in range(1, STEPS + 1)]
    return fmean(losses[STEPS // 2 :])


if __name__ == "__main__":
    comparisons = read_preferences(PreferenceSource(source=sys.argv[1])).records
    one_turn = [vote for vote in comparisons if len(as_messages(vote.prompt)) == 1]
    for eps in (1e-5, 1e-8):
        print(f"eps {eps:g}: SFT's loss fell by {fall_in_sft_loss(one_turn, eps):.3f}")
        print(f"eps {eps:g}: DPO's loss is {dpo_loss(one_turn, eps):.3f}")
