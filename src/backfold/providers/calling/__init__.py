"""Calling a provider: one endpoint, one client with retries, and one way to ask for a window."""
