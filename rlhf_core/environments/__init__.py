"""What answers a policy between its turns: the user's tools and class, and a simulated user."""
