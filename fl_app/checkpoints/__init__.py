"""Saving a run between two rounds, and resuming it."""
