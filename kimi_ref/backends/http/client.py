"""JSON over HTTP with one address: no proxy, no redirect, and no reply without a bound."""

import json
import os
import time
from typing import Any
from urllib.parse import urlsplit

from kimi_ref.errors import InputError

API_KEY = "KIMI_REF_API_KEY"
MOST_BYTES = 2**26


class Refusal(InputError):
    """The server answered that it does not take this request."""


def is_address(target: object) -> bool:
    return isinstance(target, str) and target.lower().startswith(("http://", "https://"))


class Client:
    def __init__(self, address: str, time_limit: float) -> None:
        try:
            import httpx
        except ImportError:
            raise InputError("a server needs httpx: pip install 'kimi-ref[http]'") from None
        try:
            parts = urlsplit(address)
            usable = parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        # The address is printed and saved, so it must hold no secret.
        if not usable or "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(f"server: expected http://HOST:PORT; a key goes in {API_KEY}")
        self.address, self._time_limit = address.rstrip("/").removesuffix("/v1"), time_limit
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{API_KEY}: holds a character that no header can")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        headers["Accept-Encoding"] = "identity"  # a compressed reply may unpack to any size
        self._http = httpx.Client(headers=headers, timeout=time_limit, trust_env=False)

    def close(self) -> None:
        self._http.close()

    def hidden(self, text: object) -> str:
        """A server may quote the key back."""
        return str(text).replace(self._key, "***") if self._key else str(text)

    def _exchange(self, path: str, body: Any) -> tuple[int, bytes]:
        import httpx

        method, data = "GET" if body is None else "POST", bytearray()
        deadline = time.monotonic() + self._time_limit
        with self._http.stream(method, self.address + path, json=body) as reply:
            for piece in reply.iter_raw():
                data += piece
                if len(data) > MOST_BYTES:
                    raise InputError(
                        f"{self.address}{path}: the reply is over {MOST_BYTES:,} bytes"
                    )
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("it keeps sending")
        return reply.status_code, bytes(data)

    def ask(self, path: str, body: Any = None) -> Any:
        """POST a body; without one, GET."""
        import httpx

        where = self.address + path
        try:
            status, data = self._exchange(path, body)
        except httpx.TimeoutException:
            cause = f"no whole reply within {self._time_limit:g} seconds (see --time-limit)"
            raise InputError(f"{where}: {cause}") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = (
                "cannot connect"
                if isinstance(error, httpx.ConnectError)
                else "the reply was cut short"
            )
            raise InputError(f"{where}: {cause}: {self.hidden(error)}") from None
        if status != 200:
            said = " ".join(self.hidden(data.decode(errors="replace")).split())[:300]
            advice = {
                **dict.fromkeys([401, 403], f"put its key in {API_KEY}"),
                **dict.fromkeys([429, 503], "it is busy or still loading, so try again later"),
                **dict.fromkeys(range(300, 400), "redirects are not followed"),
            }.get(status)
            kind = InputError if advice else Refusal
            raise kind(f"{where}: status {status}: {'; '.join(filter(None, [said, advice]))}")
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise InputError(f"{where}: the reply was cut short, or is not JSON") from None
