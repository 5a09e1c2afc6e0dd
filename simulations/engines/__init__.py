"""The engines, which start a run and see it to its end."""
