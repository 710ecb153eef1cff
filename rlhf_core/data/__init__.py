"""Records, the files they come from, and splits. Loads no torch."""
