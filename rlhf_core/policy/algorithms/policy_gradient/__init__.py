"""What PPO, RLOO, GRPO and REINFORCE++ share: an advantage for each sampled token, and a loss on each."""
