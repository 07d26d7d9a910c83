"""What `compare` says of honest conversions of trained weights: SmolLM2-135M, laid out as MLA.

python -m benchmarks.conversions
"""

import time
from dataclasses import replace

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor

import kimi_ref
from benchmarks.detection.trained import PASSAGE, SMOL, assembled, smollm2
from kimi_ref.model import Kimi
from kimi_ref.weights.formats import FORMATS


def whole_model() -> Kimi:
    """All 30 layers, with the real vocabulary."""
    config, weights = smollm2(range(30))
    file = safe_open(hf_hub_download(SMOL, "model.safetensors"), "pt")
    table = file.get_tensor("model.embed_tokens.weight")
    weights |= {"model.embed_tokens.weight": table, "lm_head.weight": table}
    config = replace(config, text=replace(config.text, vocab_size=len(table)))
    return assembled(config, weights, torch.float32)


def in_integers(model: Kimi, bits: int) -> dict[str, Tensor]:
    """Every matrix of the layers, rounded to nearest in asymmetric groups of 64."""
    kind, stored = replace(FORMATS["int4-asymmetric"], bits=bits, block=(1, 64)), {}
    for name, weight in model.state_dict().items():
        parts = kind.encode(weight) if "_proj" in name else {"weight": weight}
        stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    return stored


def main() -> None:
    model = whole_model()
    ids = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")).encode(PASSAGE).ids
    for bits in 8, 4, 3:
        stored, start = in_integers(model, bits), time.process_time()
        comparison = kimi_ref.compare(model, stored, {"input_ids": torch.tensor([ids])})
        print(f"{bits} bits, in {time.process_time() - start:.0f} s of CPU\n{comparison}\n")


if __name__ == "__main__":
    main()
