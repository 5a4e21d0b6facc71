"""backfold inside a coding agent, with no proxy.

The client loads a *shim* from `shims/`, which starts the *engine* and passes it data. Each client has one
module here, which describes it as a `Plugin`, and one row in `PLUGINS`.
"""

from types import MappingProxyType

# By the client's command. A module is imported only when it is needed.
PLUGINS = MappingProxyType(
    {
        "claude": f"{__name__}.claude:PLUGIN",
        "pi": f"{__name__}.pi:PLUGIN",
        "opencode": f"{__name__}.opencode:PLUGIN",
        "codex": f"{__name__}.codex:PLUGIN",
    }
)
