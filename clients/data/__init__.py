"""Data sets: read as they are published, prepared once, and shared as memory maps."""

from clients.data.cache import load
from clients.data.dataset import Dataset

__all__ = ["Dataset", "load"]
