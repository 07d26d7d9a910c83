"""The ops that ran as our code in place of the engine's. A pass says nothing of the originals."""

from collections.abc import Callable
from functools import wraps
from typing import Any

USED: set[str] = set()


def stand_in(op: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """`replacement`, which enters the report under the name `op` once it is called."""

    @wraps(replacement)
    def noted(*args: Any, **kwargs: Any) -> Any:
        USED.add(op)
        return replacement(*args, **kwargs)

    return noted
