"""Finding, before any time is spent, what would ruin a round."""
