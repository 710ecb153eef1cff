"""Fast and frugal replacements for parts of a transformer: attention, the output layer, norms and products."""
