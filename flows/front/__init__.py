"""The front behind `rlhf serve`: it picks a version for each request, passes it to that one's server, and logs it."""
