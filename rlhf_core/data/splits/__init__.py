"""Which prompts are trained on, and which are kept for measuring."""
