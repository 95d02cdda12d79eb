"""What outlives a restart: the records of runs, and their history, in one SQLite file."""
