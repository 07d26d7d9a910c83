"""Engines that misbehave, for the worker to load. They run no model."""

import os
import signal
import socket
import subprocess
import sys
import time
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path


def _start_a_child():
    """It keeps the worker's connection open, as an engine's ranks do."""
    child = subprocess.Popen(["sleep", "600"], close_fds=False)
    Path(os.environ["PIDS"]).write_text(f"{os.getpid()} {child.pid}")


def idles(setup):
    _start_a_child()


def hangs(setup):
    _start_a_child()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("waiting for rank 1", flush=True)
    time.sleep(600)


def dies(setup):
    _start_a_child()
    os.kill(os.getpid(), signal.SIGKILL)


def shares_memory(setup):
    memory = SharedMemory(create=True, size=1)
    Path(os.environ["PIDS"]).write_text(str(resource_tracker._resource_tracker._pid))
    raise RuntimeError(memory.name)


def raises(setup):
    _start_a_child()
    raise KeyError("no such kernel")


def talks_to_itself(setup):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()


def announces(setup):
    """Only the event that Python raises before such a call: nothing is bound or sent."""
    with socket.socket() as sock:
        sys.audit(os.environ["EVENT"], sock, (os.environ["HOST"], 9))


class HangsWhileServing:
    def __init__(self, setup):
        pass

    def serve(self, workload, trace):
        hangs(None)
