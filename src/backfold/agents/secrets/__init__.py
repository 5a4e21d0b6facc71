"""The one filter between a project's text and the model, for both agents.

`files.py` says which files are withheld whole. In all others, `masking.py` masks what has a secret's shape,
and what `values.py` finds under a name such as `password`.
"""
