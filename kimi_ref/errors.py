"""The one exception that bad input raises, and how other errors are told apart."""

import re


class InputError(ValueError):
    """Input was refused. The message names the file, key or argument, and the cause."""

    __module__ = "kimi_ref"


class LostRankError(RuntimeError):
    """A process that shared the judging has gone, and its part of the verdict with it."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch says so with a plain RuntimeError, in words that depend on the allocator."""
    words = r"(can't|cannot) allocate memory|not enough memory|out of memory|bad_alloc"
    said = isinstance(error, RuntimeError | OSError) and re.search(words, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(said)


def printable(text: str) -> str:
    """Names come from users' files, and must not be able to drive a terminal or fake a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
