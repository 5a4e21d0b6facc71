"""A request as backfold reads it: its messages, their keys and their tokens."""
