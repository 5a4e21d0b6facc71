"""Turning a compress zone into summaries."""
