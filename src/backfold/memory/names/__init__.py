"""The index of names: the paths, symbols, ids and URLs that the agent is likely to need again."""

from backfold.memory.names.choosing import index
from backfold.memory.names.finding import names_in
from backfold.memory.names.reading import found_in, strings
from backfold.memory.names.tallying import Tally, tally
from backfold.memory.names.uses import Use
from backfold.memory.names.writing import read, written

__all__ = ["Tally", "Use", "found_in", "index", "names_in", "read", "strings", "tally", "written"]
