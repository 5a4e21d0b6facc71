"""The history rules of each wire format, in the providers' own words where those are known."""


class Rejected(Exception):
    """A request that the provider would refuse."""

    def __init__(self, message, *, code=None, param=None):
        super().__init__(message)
        self.message, self.code, self.param = message, code, param
