"""Getting votes: choosing what to ask about, collecting answers, and the queue that people label."""
