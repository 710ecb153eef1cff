"""What all tasks share: the round's context, cache keys, reuse of stored results, and retries."""
