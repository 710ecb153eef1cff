"""Finding and loading models, turning text into tokens, log-probabilities, classifiers and adapters."""
