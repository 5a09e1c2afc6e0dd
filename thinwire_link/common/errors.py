"""Errors whose message is written for the user, and needs no traceback."""


class ThinwireError(Exception):
    """A failure with a known cause."""


class InputError(ThinwireError, ValueError):
    """A setting, file or function of the user's cannot be used."""


class PayloadError(ThinwireError, ValueError):
    """Arrays or bytes that cross a link cannot be used."""


class FederationError(ThinwireError):
    """The nodes cannot carry the run."""


def describe(error: BaseException) -> str:
    """Return the cause of `error`, with its type where the message was not written for users.

    >>> describe(KeyError("w")), describe(MemoryError())
    ("KeyError: 'w'", 'MemoryError: the memory ran out; try a smaller window, batch or model')
    """
    if isinstance(error, ThinwireError):
        return str(error)
    if isinstance(error, MemoryError) and not str(error):
        return "MemoryError: the memory ran out; try a smaller window, batch or model"
    return f"{type(error).__name__}: {error}".strip()


def one_line(text: str, limit: int = 500) -> str:
    """Make text from another machine short and harmless on a terminal.

    >>> one_line("out of\\n\\x07 memory", limit=10)
    'out of mem…'
    """
    printable = "".join(c if c.isprintable() else " " for c in text[: 4 * limit])
    line = " ".join(printable.split())
    return line if len(line) <= limit else line[:limit] + "…"
