"""What any program needs: atomic files, the console, SQLite, threads, hashing and loading users' code."""
