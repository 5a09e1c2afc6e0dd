"""Engines, sweeps, analysis, plots and reports."""
