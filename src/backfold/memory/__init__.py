"""The memory text, which stands in a view for the messages that were folded.

`voices` gives each piece of a conversation its speaker. From the pieces, `words` takes what the user said,
`names` an index, and `working` the working state, whose sections are in `tasks` and `quoted`. `text` writes
it all, and reads it back.
"""
