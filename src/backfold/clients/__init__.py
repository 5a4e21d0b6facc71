"""What backfold knows of coding agents and other clients."""
