"""The memory text: a file for each section, and `working.py` with the table that lists them."""
