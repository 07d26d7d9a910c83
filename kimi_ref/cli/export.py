"""`kimi-ref export`: a model as vision, embedding and decoder graphs."""

import argparse
from pathlib import Path

from kimi_ref.cli.options import PRECISIONS, add_source, emit, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--format", required=True, choices=["pt2", "onnx", "executorch"])
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument("--taps", action="store_true", help="also output the standard taps")
    parser.add_argument("--only", choices=["vision", "text"], help="only this half of the model")
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="float32", help="only .pt2 takes another"
    )
    parser.add_argument(
        "--chunk", type=int, default=8, metavar="N", help="tokens per decoder call (default 8)"
    )
    parser.add_argument(
        "--max-tokens", type=int, default=2048, metavar="N", help="cache slots (default 2048)"
    )
    parser.add_argument(
        "--max-patches",
        type=int,
        metavar="N",
        help="patches per vision call (default: any number, or 4096 in ExecuTorch)",
    )


def run(args: argparse.Namespace) -> int:
    from kimi_ref.export import export

    manifest = export(
        load_model(args),
        args.out,
        args.format,
        taps=args.taps,
        precision=args.precision,
        chunk=args.chunk,
        max_tokens=args.max_tokens,
        max_patches=args.max_patches,
    )
    files = sorted(args.out.iterdir())
    lines = [f"{path}  {path.stat().st_size:,} bytes" for path in files]
    if "vision" in manifest.graphs:
        patches = f"up to {manifest.max_patches:,}" if manifest.max_patches else "any number of"
        lines.append(f"vision: {patches} patches per call")
    if "decoder" in manifest.graphs:
        lines.append(f"text: up to {manifest.max_tokens:,} tokens, {manifest.chunk} per call")
    emit(args, "\n".join(lines), {"files": list(map(str, files)), **manifest.to_dict()})
    return 0
