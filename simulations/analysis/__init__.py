"""Run folders as pandas frames and summary tables. It imports neither TensorFlow nor Ray."""

from simulations.analysis.loading import Runs, load
from simulations.analysis.summaries import summarize, to_target
from simulations.analysis.tables import presented, write_table

__all__ = ["Runs", "load", "presented", "summarize", "to_target", "write_table"]
