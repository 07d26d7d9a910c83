"""Ready checks of the Triton kernels in fla, vLLM and SGLang: what `kimi-ref kernels` runs.

Each library's module wraps its kernels in the signatures of our mechanisms. A wrapper imports its
kernel when it is called, so one that a checkout lacks does not stop the others.
"""

LIBRARIES = ("fla", "vllm", "sglang")
