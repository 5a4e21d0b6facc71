"""The logs that coding agents write, as the request that their last turn would send."""
