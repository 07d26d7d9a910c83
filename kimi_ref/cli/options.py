"""Options that several commands share."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.settings import SETTINGS

if TYPE_CHECKING:
    from kimi_ref.model import Kimi

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
PRECISIONS = ("float64", "float32", "bfloat16", "float16")


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint folder, a Hugging Face repo id, or a preset such as kimi-k3-tiny",
    )
    parser.add_argument("--seed", type=int, default=0, help="of a preset's weights (default 0)")
    parser.add_argument("--adapter", metavar="DIR", help="a LoRA that PEFT saved, to merge in")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=f"match a backend's known departure: {', '.join(SETTINGS)}",
    )


def add_part(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", metavar="0-3,7", help="only these decoder layers, from 0")
    parser.add_argument("--only", choices=["vision", "text"], help="only this half of the model")
    parser.add_argument("--device", default="cpu", help="where the golden model runs")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--ids", nargs="+", metavar="ID", help="one prompt, as 1,2,3 or 1 2 3")
    given.add_argument("--text", help="one prompt, for the checkpoint's tokenizer; no BOS is added")
    given.add_argument("--inputs", type=Path, metavar="DUMP", help="take a dump's inputs")
    parser.add_argument(
        "--images",
        "--image",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="one for each placeholder among the ids; or before the text; or the whole prompt",
    )


def pairs(items: list[str], option: str) -> dict[str, str]:
    """['a=1'] -> {'a': '1'}"""
    for item in items:
        if "=" not in item:
            raise InputError(f"{option}: expected NAME=VALUE, got {item!r}")
    return dict(item.split("=", 1) for item in items)


def settings(args: argparse.Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in pairs(args.set, "--set").items():
        if name not in SETTINGS:
            raise InputError(f"--set {name}: no such setting; there are {', '.join(SETTINGS)}")
        try:
            values[name] = (
                text.lower() == "true" if text.lower() in ("true", "false") else float(text)
            )
        except ValueError:
            raise InputError(f"--set {name}: {text!r} is not a number, true or false") from None
    return values


def load_model(args: argparse.Namespace, dtype: str = "float64") -> "Kimi":
    import torch

    from kimi_ref.weights.loading.loader import load

    return load(
        args.source,
        getattr(torch, dtype),
        getattr(args, "device", "cpu"),
        seed=args.seed,
        layers=getattr(args, "layers", None),
        only=getattr(args, "only", None),
        adapter=args.adapter,
        **settings(args),
    )


def _ids(words: list[str]) -> list[int]:
    pieces = " ".join(words).strip("[] ").replace(",", " ").split()
    for piece in pieces:
        if not piece.isdecimal() or len(piece) > 18:
            raise InputError(f"--ids: {piece!r} is not a token id")
    return [int(piece) for piece in pieces]


def gives_inputs(args: argparse.Namespace) -> bool:
    return bool(args.ids or args.inputs or args.images or args.text is not None)


def given_inputs(args: argparse.Namespace, model: "Kimi") -> dict[str, Any]:
    """What the options of `add_inputs` ask for; with none of them, the probing inputs."""
    import torch

    from kimi_ref.media import preprocess
    from kimi_ref.media.prompts import tokenize
    from kimi_ref.parity.dumps import open_dump
    from kimi_ref.parity.probes.combined import probing_inputs
    from kimi_ref.parity.run.tracing import inputs_of

    if not gives_inputs(args):
        return probing_inputs(model.config, args.seed)
    if args.text is not None:
        return tokenize(model, args.text, args.images or ())
    inputs: dict[str, Any] = inputs_of(model, open_dump(args.inputs)) if args.inputs else {}
    if args.images:
        inputs |= preprocess(args.images, model)
    if args.ids:
        inputs["input_ids"] = torch.tensor([_ids(args.ids)], dtype=torch.long)
    elif not args.inputs:
        inputs["input_ids"] = torch.tensor([[model.config.media_token_id] * len(args.images)])
    return inputs


def emit(args: argparse.Namespace, text: object, document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False) if args.json else text, flush=True)


def add_page(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the result as a page")


def prepare_page(args: argparse.Namespace) -> None:
    """Before the work, so that it is not lost for want of a package."""
    if args.html:
        from kimi_ref.parity.report.figures import require_matplotlib

        require_matplotlib()


def write_page(args: argparse.Namespace, result: Any) -> None:
    if args.html and result:
        with staged(args.html) as path:
            path.write_text(result.to_html(), encoding="utf-8")
