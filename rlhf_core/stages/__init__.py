"""One function for each box of the loop: a typed input, a typed result, and files in folders."""
