"""Sizes past which input is refused before anything is allocated. All are well above K3's."""

from kimi_ref.errors import InputError

LIMITS = {
    "layers": 1024,
    "experts": 8192,
    "experts in all layers": 2**19,
    "channels": 2**20,
    "vocabulary entries": 2**22,
    "tokens": 2**22,
    "patches": 2**21,
    "bytes of JSON": 2**28,
    "unpacked bytes in one tensor": 2**36,
}


def check_limit(where: object, count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise InputError(f"{where}: {count:,} {what} is over the limit of {LIMITS[what]:,}")
