"""One of two FSDP2 ranks, each with its own batch: `python fsdp_step.py FOLDER RANK`"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import kimi_ref
from kimi_ref.backends.transformers import to_transformers

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
ids = torch.randint(3, 250, (1, 12 + 7 * rank), generator=torch.Generator().manual_seed(rank))
for name in ("right", "means", "unreduced"):
    network = to_transformers(kimi_ref.load("kimi-linear-tiny")).requires_grad_()
    for layer in network.model.layers:
        fully_shard(layer)
    fully_shard(
        network, ignored_params={network.model.norm.weight} if name == "unreduced" else None
    )
    with kimi_ref.record(network, f"{folder}/{name}{rank}.safetensors", gradients=True):
        # FSDP takes the ranks' mean, so each divides by half of all the labelled tokens.
        count = None if name == "means" else (11 + 18) / 2
        network(ids, labels=ids, use_cache=False, num_items_in_batch=count).loss.backward()
dist.destroy_process_group()
