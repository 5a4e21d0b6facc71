"""What backfold would have saved and lost in recorded conversations.

A file becomes a `recording`, which the `simulation` plays through the real driver under each strategy. The
`score` measures every view with its own `readers`. The `comparison` keeps one file's results, the `report`
puts all files' results in words, and `export` writes the report for a terminal, a script or a browser.
"""
