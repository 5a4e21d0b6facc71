"""`backfold chat`: one long conversation in a terminal."""
