"""Text encoding, loading, sampling and log-probabilities."""
