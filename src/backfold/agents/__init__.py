"""Two agents on one loop. They compress through the public names only: start at `loop.py`."""
