"""`backfold review`: one conversation for each changed file.

`plan.py` reads the repository first: `git.py` works out what to compare, `changes.py` reads the diff, and
`selection.py` decides what the model may see. Then `command.py` runs `reviewer.py` on each file, and
`report.py` shows the progress and the result.
"""
