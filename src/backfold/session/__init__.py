"""The driver: threads, tasks and clocks around the core."""
