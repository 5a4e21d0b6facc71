"""Zones, the ladder, memory text and counting. Nothing here has I/O, a clock or a thread."""
