"""`backfold exam`: what a model still knows of a conversation after a fold. Start at `sitting.py`."""
