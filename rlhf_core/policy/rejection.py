"""Rejection sampling (Dong et al. 2023; Touvron et al. 2023): fine-tune on the best of each prompt's answers."""

from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.online import Online
from rlhf_core.policy.rollout import Rollout, timed


class RejectionSampling(Online):
    """One update for each rollout. It has no KL penalty: the limits on KL and gold are what stop it."""

    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        count = self.settings.answers_per_prompt
        scores = rollout.scores.view(-1, count)
        # Where all of a prompt's answers score the same, none is the best.
        useful = (scores != scores[:, :1]).any(1).tolist()
        best = [rollout.episodes[at * count + own] for at, own in enumerate(scores.argmax(1).tolist()) if useful[at]]
        metrics = {"policy/skipped": 1 - len(best) / len(scores)}
        with timed(metrics, "update"):
            if best:
                metrics["policy/loss"] = accumulate_likelihood(self.policy.decoder, self.optimiser, best)
                metrics |= self.update(number)
        return metrics
