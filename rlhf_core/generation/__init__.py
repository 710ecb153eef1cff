"""The policy, and the generators that sample its answers."""
