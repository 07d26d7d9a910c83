"""`kimi-ref diff`: judge a dump."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from kimi_ref.cli.options import (
    EXIT_STATUS,
    add_page,
    add_part,
    add_source,
    emit,
    load_model,
    pairs,
    prepare_page,
    write_page,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "dump",
        metavar="DUMP",
        nargs="*",
        type=Path,
        help="a .safetensors, .npz or .pt file, a folder of taps, a server's replies as .json "
        "or .jsonl, or llama.cpp's base file; one for each rank. "
        "With none, SOURCE is a kit, and all its dumps are judged",
    )
    add_part(parser)
    parser.add_argument(
        "--precision",
        metavar="DTYPE",
        help="the backend's, as bfloat16 or vision=float32,text=bfloat16; by default, its taps'",
    )
    parser.add_argument(
        "--declare",
        action="append",
        default=[],
        metavar="WHAT",
        help="what the backend does on purpose: {fp8,fp16}-kv-cache, {fp4,fp8,int8}-activations, "
        "{fp4,fp8,int8}-expert-activations, bf16-router, bf16-experts, tf32, bf16x3, autocast, "
        "stochastic-rounding or truncation",
    )
    parser.add_argument(
        "--names",
        action="append",
        metavar="MAP",
        help="a JSON file of its names -> ours, or vllm, sglang, sglang-k3 or tensorrt-llm",
    )
    parser.add_argument(
        "--shard",
        action="append",
        default=[],
        metavar="GLOB=HOW",
        help="how ranks split these taps: an axis, `sum` or `first`",
    )
    parser.add_argument(
        "--padded",
        action="store_true",
        help="drop the rows that fill its buffers past the real ones",
    )
    parser.add_argument(
        "--images",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="judge its pixel_values against these",
    )
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="PATH",
        help="its own weights, to compare and to judge it on",
    )
    parser.add_argument(
        "--sample",
        type=int,
        metavar="N",
        help="judge about N tokens of a long run, each against all its keys",
    )
    parser.add_argument(
        "--as-given",
        action="store_true",
        help="its positions and masks are meant, even where they contradict each other",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="ask about its taps alone, even if they cover no attention or feed-forward branch",
    )
    parser.add_argument("--no-diagnose", action="store_true", help="locate a failure, and no more")
    add_page(parser)


@contextmanager
def _ranks(args: argparse.Namespace) -> Iterator[int | None]:
    """This process's rank under torchrun; otherwise None."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or not {"RANK", "MASTER_ADDR"} <= set(os.environ):
        yield None
        return
    import torch.distributed as dist

    if args.device == "cuda":
        args.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    dist.init_process_group("gloo", timeout=timedelta(minutes=30))
    yield dist.get_rank()
    dist.barrier()  # torchrun stops every rank when one fails, so wait until the report is out
    dist.destroy_process_group()


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.diff import diff

    if not args.dump:
        from kimi_ref.cli import diff_folder

        add_arguments(parser := argparse.ArgumentParser())
        return diff_folder.run(args, parser.parse_args(["SOURCE"]))
    precision = args.precision
    if precision and "=" in precision:
        precision = pairs(precision.split(","), "--precision")
    prepare_page(args)
    with _ranks(args) as rank:
        report = diff(
            load_model(args),
            args.dump if len(args.dump) > 1 else args.dump[0],
            precision=precision,
            declare=[name for names in args.declare for name in names.split(",")],
            names=args.names,
            shards=pairs(args.shard, "--shard") or None,
            padded=args.padded,
            as_given=args.as_given,
            partial=args.partial,
            images=args.images,
            weights=args.weights,
            diagnose=not args.no_diagnose,
            sample=args.sample,
            distributed=rank is not None,
            interactive=True,
        )
        if not rank:
            write_page(args, report)
            emit(args, report, report.to_dict())
    return EXIT_STATUS[report.verdict]
