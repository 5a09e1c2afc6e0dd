"""The codecs, which turn arrays into bytes and back. `catalog.py` lists them by name."""
