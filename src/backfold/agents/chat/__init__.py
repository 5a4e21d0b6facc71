"""`backfold chat`: one long conversation in a terminal.

`command.py` reads lines, and hands messages to the conversation in `conversation.py`, which `saved.py` keeps
on disk. `terminal.py` does the input and the output, and `markdown.py` draws the answers.
"""
