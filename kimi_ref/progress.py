"""Progress bars: on standard error, only on a terminal, and only once work has run a while."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, desc=what, total=total, disable=None, leave=False, delay=1.0)
