"""Progress bars: on standard error, only on a terminal, and only once work has run a while."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from kimi_ref.errors import printable

T = TypeVar("T")


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, desc=what, total=total, disable=None, leave=False, delay=1.0)


def note(line: str) -> None:
    """Tell whoever is watching at once, above any bar."""
    if sys.stderr.isatty():
        tqdm.write(printable(line), file=sys.stderr)
