"""Simulated time and energy."""
