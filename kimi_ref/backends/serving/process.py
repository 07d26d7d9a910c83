"""A worker in another Python, which answers within a time limit and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from kimi_ref.backends.serving import loopback, worker
from kimi_ref.errors import InputError

# It leads the engine's process group, and ends the group when its input closes. So the engine
# goes even if we are killed outright.
_GUARD = "import os, sys; sys.stdin.read(); os.killpg(0, 9)"


class EngineError(RuntimeError):
    """The engine raised an exception, or died."""


def _environment(scratch: Path, extra: Mapping[str, str]) -> dict[str, str]:
    """Only our package joins the path: the folder around it may hold another torch."""
    if not (link := scratch / "path" / "kimi_ref").exists():
        link.parent.mkdir()
        link.symlink_to(Path(__file__).resolve().parents[2])
    path = os.pathsep.join(filter(None, [str(link.parent), os.environ.get("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if name not in loopback.UNSET}
    ours = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "TMPDIR": str(scratch)}
    # Ranks are forked, and no pool of threads survives that. It is too late once torch is imported.
    ours |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    return inherited | dict(extra) | loopback.ENVIRONMENT | ours


def _end(guard: subprocess.Popen[bytes], members: list[subprocess.Popen[bytes]]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(guard.pid, signal.SIGKILL)
    for process in (guard, *members):
        process.communicate()
    # The engine's own children cannot be waited for, and take a moment to release their memory.
    with suppress(OSError):
        for _ in range(300):
            os.killpg(guard.pid, 0)
            time.sleep(0.01)


class WorkerProcess:
    def __init__(self, python: str, scratch: Path, environment: Mapping[str, str]) -> None:
        self._log, members = scratch / "engine.log", list[subprocess.Popen[bytes]]()
        command = [sys.executable, "-I", "-S", "-c", _GUARD]
        guard = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.group, self.stop = guard.pid, weakref.finalize(self, _end, guard, members)
        self._connection, theirs = Pipe()
        try:
            with theirs, self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [python, "-m", worker.__name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=_environment(scratch, environment),
                    pass_fds=[theirs.fileno()],
                    process_group=self.group,
                )
        except OSError as error:
            self.stop()
            raise InputError(f"python: cannot run {python}: {error.strerror}") from error
        members.append(self._process)

    def ask(self, method: str, time_limit: float, **arguments: Any) -> dict[str, Any]:
        """Call a method of `Worker`. Any failure ends the worker, whose state is then unknown."""
        try:
            reply = self._exchange({"method": method, "arguments": arguments}, time_limit)
            if "refusal" in reply:
                raise InputError(reply["refusal"])
            if "error" in reply:
                raise EngineError(reply["error"])
        except BaseException:
            self.stop()
            raise
        return reply["result"]

    def _exchange(self, message: dict[str, Any], time_limit: float) -> dict[str, Any]:
        deadline = time.monotonic() + time_limit
        with suppress(EOFError, ConnectionError):
            self._connection.send_bytes(json.dumps(message).encode())
            # A dead worker's children may keep the connection open.
            while self._process.poll() is None:
                if self._connection.poll(0.1):
                    return json.loads(self._connection.recv_bytes())
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"the engine was stopped after {time_limit:g} seconds (see --time-limit)"
                        f"{self._last_words()}"
                    )
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise EngineError(f"the engine died ({how}){self._last_words()}")

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()[-2:]
        return f": {' / '.join(lines)}" if lines else ""
