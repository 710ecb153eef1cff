"""An advantage estimator of your own: compare each answer with the median of its prompt's answers.

Unlike a mean, a median is hardly moved by one answer that the reward scores wildly. In a recipe:

    optimize:
      algorithm: median_advantage.py:MedianAdvantage
      options: {limit: 2.0}
"""

from pydantic import Field

from rlhf_core.policy.algorithms import AdvantageEstimator
from rlhf_core.settings import Section


class MedianAdvantage(AdvantageEstimator):
    compares_answers = True  # so each prompt gets 4 answers by default, and a group of 1 is refused

    class Options(Section):
        limit: float = Field(5.0, gt=0, description="No advantage is larger than this, in either direction.")

    def advantages(self, rollout, beta):
        """Return one advantage for each answer: its return less the median return of its prompt's answers."""
        returns = rollout.token_rewards(beta).sum(1)  # the score, less the KL penalty
        by_prompt = returns.view(-1, self.settings.answers_per_prompt)
        advantages = by_prompt - by_prompt.quantile(0.5, dim=1, keepdim=True)
        return advantages.clamp(-self.options.limit, self.options.limit).flatten()
