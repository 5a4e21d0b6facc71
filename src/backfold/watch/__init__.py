"""What an operator sees: the live page and its API, the metrics, traces, and two commands.

A request for the page passes from `monitor` (who may ask) to `page` (what is asked), which fetches records
through `reading`. `facts`, `search` and `savings` work out what they show, and `drawing` makes the HTML.
`listing` writes the output of `backfold sessions`, and `inspection` that of `backfold inspect`.
"""
