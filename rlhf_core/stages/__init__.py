"""One function for each box of the loop. It takes plain values, and writes its result into a folder."""
