"""Recorded conversations: reading them, and replaying them on a simulated clock."""
