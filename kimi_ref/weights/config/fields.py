"""Typed access to a JSON object, with errors that name the file and the key."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit

REQUIRED: Any = object()


class Fields:
    """Each getter takes a default for an absent key; without one the key is required.

    `defaults`, by dotted path, come before a getter's own. Those that are used go into `taken`.
    """

    def __init__(
        self, values: Mapping[str, Any], where: str, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.values, self.where, self.defaults = values, where, defaults or {}
        self.taken: dict[str, Any] = {}
        self._path = ""

    def refuse(self, key: str, cause: str) -> NoReturn:
        raise InputError(f"{self.where}{key}: {cause}")

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        if key in self.values:
            return self.values[key]
        if (path := self._path + key) in self.defaults:
            return self.taken.setdefault(path, self.defaults[path])
        if default is REQUIRED:
            self.refuse(key, "missing, and it changes the maths")
        return default

    def is_null(self, key: str, default: Any = REQUIRED) -> bool:
        return self.get(key, default) is None

    def section(self, key: str) -> "Fields":
        if not isinstance(value := self.get(key), dict):
            self.refuse(key, f"expected an object, got {value!r}")
        inner = Fields(value, f"{self.where}{key}.", self.defaults)
        inner.taken, inner._path = self.taken, f"{self._path}{key}."
        return inner

    def count(self, key: str, default: Any = REQUIRED, of: str = "channels", least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or value % 1 != 0 or value < least:
            self.refuse(key, f"expected a whole number of at least {least}, got {value!r}")
        self.limit(key, int(value), of)
        return int(value)

    def counts(self, key: str, default: Any = REQUIRED, of: str = "layers") -> tuple[int, ...]:
        if not isinstance(values := self.get(key, default), list):
            self.refuse(key, f"expected a list of whole numbers, got {values!r}")
        return tuple(Fields({key: value}, self.where).count(key, of=of) for value in values)

    def pair(self, key: str) -> tuple[int, int]:
        if len(values := self.counts(key, of="channels")) != 2:
            self.refuse(key, f"expected two numbers, got {list(values)}")
        return values[0], values[1]

    def kinds(self, key: str, layers: int, *allowed: str) -> list[str]:
        """One of `allowed` for each layer. Entries past the last layer are left out."""
        if not isinstance(values := self.get(key), list) or len(values) < layers:
            self.refuse(key, f"expected a list with an entry for each of {layers} layers")
        return [Fields({key: v}, self.where).one_of(key, *allowed) for v in values[:layers]]

    def limit(self, what: str, count: int, of: str = "channels") -> None:
        check_limit(f"{self.where}{what}", count, of)

    def number(self, key: str, default: Any = REQUIRED, above: float = 0.0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not max(above, -1e300) < value < 1e300:
            bound = f" above {above:g}" if math.isfinite(above) else ""
            self.refuse(key, f"expected a finite number{bound}, got {value!r}")
        return float(value)

    def one_of(self, key: str, *allowed: Any, default: Any = REQUIRED) -> Any:
        if (value := self.get(key, default)) not in allowed:
            self.refuse(
                key, f"{value!r} is not supported; expected {' or '.join(map(repr, allowed))}"
            )
        return value

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        return bool(self.one_of(key, True, False, default=default))
