"""Optimizers for the server's step."""


def parse(text: str) -> object:
    """Return the optimizer that `text` names."""
    return None
