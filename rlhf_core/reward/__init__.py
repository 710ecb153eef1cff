"""The reward model and its training."""
