"""Stands for `python` in SGLang's recipe: `-m MODULE ...`, with interpreted kernels.

The processes that the server spawns import this file again, and so are prepared too.
"""

import runpy
import sys
from importlib import import_module

from kimi_ref.backends.serving.loopback import keep_on_loopback
from kimi_ref.backends.sglang.without_gpu import prepare_scheduler

FLAGS = """
--device cpu --attention-backend triton --max-total-tokens 512 --max-running-requests 4
--max-mamba-cache-size 8 --nccl-port 1
"""

keep_on_loopback()
prepare_scheduler()
# It would leave a file in /dev/shm.
import_module("sglang.srt.managers.scheduler").create_load_snapshot_writer = lambda *_, **__: None
if __name__ == "__main__":
    _, _, module, *flags = sys.argv
    sys.argv[1:] = [*FLAGS.split(), *flags]
    runpy.run_module(module, run_name="__main__")
