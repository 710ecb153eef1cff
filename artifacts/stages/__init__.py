"""For each stage, what it is made from: the key by which its result is found again, and its inputs from the store."""
