"""Counting what an engine's scheduler does, where no trace shows it."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock


def no_events() -> Counter[str]:
    return Counter(evictions=0, preemptions=0)


def counting(
    events: Counter[str],
    event: str,
    owner: Any,
    method: str,
    count: Callable[[Any], int] = lambda _: 1,
) -> Any:
    """A context in which each call of a method adds `count(its result)` to an event."""
    own = getattr(owner, method)

    def counted(*args: Any, **kwargs: Any) -> Any:
        events[event] += count(result := own(*args, **kwargs))
        return result

    return mock.patch.object(owner, method, counted)
