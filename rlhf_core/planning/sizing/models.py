"""The shapes of all the models that a round loads, and which of them it trains."""

from dataclasses import dataclass

from rlhf_core.planning.sizing.shapes import Shape


@dataclass(frozen=True)
class RoundModels:
    """Each list holds the local models of one judge, and is empty if it has none."""

    policy: Shape
    reward_base: Shape
    rewards: list[Shape]  # what scores the rollouts
    labellers: list[Shape]
    revisers: list[Shape]
    gold: list[Shape]
    bonus: list[Shape]
    suites: list[Shape]
    trained_rewards: int  # how many reward models a round trains, counting a `holdout` judge
    prompt_tokens: float  # of a typical prompt
    first_round: bool  # it starts from the original policy, which saves a frozen copy
    copies_policy: bool  # whether the original is still to be copied into the store, as a local folder is
