"""Which votes are the same, and how they are merged, corrected and withdrawn."""
