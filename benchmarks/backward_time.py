"""`diff` of one full-width Kimi-Linear layer's gradients, beside its float64 backward pass.

The layer has all 256 experts. Its gradients take 3.6 GB in bfloat16, and wait in a temporary file.
The float64 peer takes each expert in turn, since the whole layer would need 29 GB.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import kimi_ref
from benchmarks.measure import GB, clock, heading, in_fresh_process, show
from benchmarks.workloads import passing_report
from kimi_ref.presets import get_preset
from kimi_ref.weights.loading.on_demand import StoredMatrix
from kimi_ref.weights.writing.shrink import shrink

PRESET, TOKENS = shrink(get_preset("kimi-linear"), layers=2, vocab=2048), 512


def _layer_step(folder: Path, dtype: torch.dtype, keep: dict | None) -> dict[str, torch.Tensor]:
    """Layer 1's forward and backward pass. With `keep`, its gradients are put there."""
    model = kimi_ref.load(folder, dtype, on_demand=True)
    layer = model.model.layers[1]
    for path, module in layer.named_modules():
        for leaf in list(getattr(module, "stored", ())) if not path.endswith(".experts") else ():
            module.hold(leaf).requires_grad_()

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, name):
            ctx.x, ctx.name = x, name
            return x @ model.origin.weights.read(name, dtype).T

        @staticmethod
        def backward(ctx, g):
            gradient = g.T @ ctx.x
            if keep is not None:
                keep[f"{ctx.name}.grad"] = gradient
            return g @ model.origin.weights.read(ctx.name, dtype), None

    def product(x: torch.Tensor, matrix: StoredMatrix) -> torch.Tensor:
        return Product.apply(x, matrix.stored_name)

    layer.feed_forward.experts.linear.fn = product
    x = torch.randn(1, TOKENS, model.config.text.width, generator=torch.Generator().manual_seed(0))
    with (
        torch.enable_grad(),
        kimi_ref.record(layer, prefix="model.layers.1", gradients=True) as step,
    ):
        out = layer(x.to(dtype).requires_grad_())[0]
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
    return dict(step)


def _record(folder: Path, path: Path) -> None:
    experts: dict[str, torch.Tensor] = {}
    kimi_ref.save_trace(_layer_step(folder, torch.bfloat16, experts) | experts, path)


def _peer(folder: Path) -> float:
    start = clock()
    _layer_step(folder, torch.float64, None)
    return clock() - start


def _judge(folder: Path, path: Path) -> int:
    return len(passing_report(kimi_ref.load(folder, layers="1"), path).taps)


def main() -> None:
    heading(f"The gradients of one full-width Kimi-Linear layer, {TOKENS} tokens")
    with TemporaryDirectory(prefix="kimi-ref-") as scratch:
        folder, path = Path(scratch, "checkpoint"), Path(scratch, "step.safetensors")
        kimi_ref.write_checkpoint(kimi_ref.load(PRESET, on_demand=True), folder)
        in_fresh_process(_record, folder, path)
        peer, judge = in_fresh_process(_peer, folder).result, in_fresh_process(_judge, folder, path)
    show("float64 forward and backward pass", f"{peer:.0f} s")
    show(
        f"diff of {judge.result} taps and gradients",
        f"{judge.seconds:.0f} s",
        f"{judge.seconds / peer:.1f}x",
    )
    show("its peak memory", f"{judge.peak / GB:.1f} GB")


if __name__ == "__main__":
    main()
