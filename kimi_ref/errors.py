"""The one exception that bad input raises."""


class InputError(ValueError):
    """Input was refused. The message names the file, key or argument, and the cause."""

    __module__ = "kimi_ref"


class LostRankError(RuntimeError):
    """A process that shared the judging has gone, and its part of the verdict with it."""


def printable(text: str) -> str:
    """Names come from users' files, and must not be able to drive a terminal or fake a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
