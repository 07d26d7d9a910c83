"""Runs Triton kernels on CPU tensors, through Triton's own interpreter with its faults repaired."""

import os
import sys

__all__ = ["interpret_triton", "launched_kernels"]


def interpret_triton(*, tf32: bool = False) -> None:
    """Make every Triton kernel of this process run on the CPU. Call it before importing any.

    With `tf32`, a float32 `tl.dot` drops the low 13 bits of its operands, as NVIDIA's tensor cores
    do, unless the kernel asks for another precision. A later call changes only that setting.
    """
    standard = sys.modules.get("triton.language.standard")
    if standard and type(standard.zeros).__name__ != "InterpretedFunction":
        raise RuntimeError(
            "Triton is already imported, and set to compile for a GPU. Call interpret_triton() "
            "earlier, or start Python with TRITON_INTERPRET=1."
        )
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined
    from kimi_ref.backends.interpreter.language import BUILDER, install

    install()
    BUILDER.tf32 = tf32


def launched_kernels() -> dict[str, int]:
    """How often each interpreted kernel has been launched so far, by its qualified name."""
    launch = sys.modules.get("kimi_ref.backends.interpreter.launch")
    return dict(launch.LAUNCHES) if launch else {}
