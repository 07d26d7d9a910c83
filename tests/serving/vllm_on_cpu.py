"""`vllm serve ...` on a CPU, with interpreted kernels, on loopback."""

import sys

from kimi_ref.backends.serving.loopback import keep_on_loopback
from kimi_ref.backends.vllm.without_gpu import prepare_vllm

keep_on_loopback()
prepare_vllm()
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv[1:] = ["serve", *sys.argv[1:], "--host", "127.0.0.1", "--enforce-eager"]
    main()
