"""Stand-ins for agents and providers. Nothing here imports backfold, so they cannot share its mistakes."""
