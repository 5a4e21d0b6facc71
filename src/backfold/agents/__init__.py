"""`backfold review` and `backfold chat`: two agents that fold through backfold's public names only.

Start at `loop.py`, which both run. `choice.py` says which model to use, `model.py` connects to it, and
`tools.py` lets it read the project. All text from the project passes through `secrets/` on its way.
"""
