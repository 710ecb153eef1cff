"""Playing prompts out to episodes, which is how everything gets answers from a policy."""
