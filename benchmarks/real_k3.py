"""Holds the golden model, on the released K3's weights, to logits that others computed from them.

    python -m benchmarks.real_k3 CHECKPOINT

The figures are from fixtures/c_logits.bin in undeemed/kimi-k3-in-rust at 32474ab (Apache 2.0),
where a C engine and a PyTorch script agree to 7.9e-6. Neither is Moonshot's code, and the eps of
their latent norms is not known, so both that ports use are tried.
"""

import sys
from collections.abc import Mapping

import torch

import kimi_ref

IDS = [3, 4, 5, 6, 7]
# The twenty largest logits after those ids, by token.
LARGEST = {
    2494: 15.021946,
    220: 12.808812,
    15: 12.729646,
    382: 12.638527,
    16: 12.299946,
    19081: 12.099142,
    397: 12.066604,
    17: 12.004008,
    87: 11.973341,
    701: 11.825323,
    1282: 11.765986,
    18: 11.694202,
    64: 11.610235,
    32: 11.570352,
    10645: 11.483973,
    83: 11.407369,
    77: 11.362380,
    28: 11.356710,
    66: 11.342228,
    5158: 11.334390,
}
AGREEMENT = 1e-4  # about ten times what those two float32 programs differ by


def agrees(source: str, known: Mapping[int, float] = LARGEST) -> bool:
    for eps in (1e-6, 1e-5):
        model = kimi_ref.load(source, only="text", latent_eps=eps)
        logits = kimi_ref.trace(model, "logits", input_ids=torch.tensor([IDS]))["logits"][0, -1]
        error = max(abs(float(logits[token]) - value) for token, value in known.items())
        same = set(logits.topk(len(known)).indices.tolist()) == known.keys()
        print(
            f"latent_eps={eps:g}: off by {error:.1e}, with {'the same' if same else 'other'} tokens"
        )
        if same and error <= AGREEMENT:
            return True
    return False


if __name__ == "__main__":
    sys.exit(not agrees(sys.argv[1]) if sys.argv[1:] else __doc__)
