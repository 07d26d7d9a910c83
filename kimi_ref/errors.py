"""The one exception that bad input raises."""


class InputError(ValueError):
    """Input was refused. The message names the file, key or argument, and the cause."""

    __module__ = "kimi_ref"
