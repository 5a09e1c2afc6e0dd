"""Lossless coding of integers, and the reading and writing of bytes."""
