"""Objectives, KL control and the training loop."""
