"""Recall gives the agent back what a view leaves out.

`archive.py` keeps the originals, `search.py` ranks them for a query, and `answering.py` is the tool itself.
"""
