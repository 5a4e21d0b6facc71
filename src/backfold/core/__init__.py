"""The fold: zones, the ladder, edits and the view. Nothing here has I/O, a clock or a thread."""
