"""Where one policy is worse than another, and how its answers differ."""
