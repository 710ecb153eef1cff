"""Evidence: the reward report and its gate, gold evaluation, guards and promotion."""
