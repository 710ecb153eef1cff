"""Taking things out of the store: models with their cards, summaries and tables."""
