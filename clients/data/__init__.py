"""Data sets: read as they are published, prepared once, and shared as memory maps."""

from clients.data.cache import load
from clients.data.dataset import Dataset
from clients.data.source import DataOptions

__all__ = ["DataOptions", "Dataset", "load"]
