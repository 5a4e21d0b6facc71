"""Where conversations outlive a process: one set of tables, in memory, SQLite or PostgreSQL."""
