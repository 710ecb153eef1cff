"""Rejection sampling (Dong et al. 2023; Touvron et al. 2023): fine-tune on the best of each prompt's answers."""

from rlhf_core.policy.advantages import scores_differ
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.online import OnlineObjective
from rlhf_core.policy.rollout import Rollout
from rlhf_core.policy.tracking import timed


class RejectionSampling(OnlineObjective):
    """Makes one update for each rollout. It has no KL penalty: the limits on KL and the gold judge are what stop it."""

    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        rows = self._best_rows(rollout)
        prompt_count = len(rollout.answers) // self.settings.answers_per_prompt
        metrics = {"policy/skipped": 1 - len(rows) / prompt_count}
        with timed(metrics, "update"):
            if rows:
                exchanges = [rollout.answers[row].exchange for row in rows]
                loss_masks = [rollout.loss_mask[row, : len(rollout.answers[row].exchange.response)] for row in rows]
                metrics["policy/loss"] = accumulate_likelihood(
                    self.policy.decoder, self.optimiser, exchanges, loss_masks=loss_masks
                )
                metrics |= self.update(number)
        return metrics

    def _best_rows(self, rollout: Rollout) -> list[int]:
        """The row of each prompt's best answer. Where all of a prompt's answers score the same, none is the best."""
        group_size = self.settings.answers_per_prompt
        has_a_best = scores_differ(rollout.scores, group_size).tolist()
        best_in_group = rollout.scores.view(-1, group_size).argmax(1).tolist()
        has_tokens = rollout.loss_mask.any(1).tolist()
        rows = []
        for prompt, best in enumerate(best_in_group):
            row = prompt * group_size + best
            if has_a_best[prompt] and has_tokens[row]:
                rows.append(row)
        return rows
