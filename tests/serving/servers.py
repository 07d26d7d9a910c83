"""Real servers on loopback, each in a process group that ends with its test."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from kimi_ref.backends.serving import loopback

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 900


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, ready):
    """Until the block ends. It starts once the server's log says `ready`."""
    environment = {name: value for name, value in os.environ.items() if name not in loopback.UNSET}
    environment |= loopback.ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        # torch's TCP store would listen on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": Path("store").absolute().as_uri(),
    }
    with (log := Path("server.log")).open("wb") as out:
        words = list(map(str, command))
        process = subprocess.Popen(words, env=environment, stdout=out, stderr=out, process_group=0)
    try:
        deadline = time.monotonic() + TIME_LIMIT
        while ready not in (text := log.read_text(errors="replace")):
            assert process.poll() is None and time.monotonic() < deadline, text[-4000:]
            time.sleep(0.2)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
