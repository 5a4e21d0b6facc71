"""`backfold review`: one conversation for each changed file."""
