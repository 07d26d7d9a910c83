"""`kimi-ref check`"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kimi_ref.cli.options import (
    EXIT_STATUS,
    PRECISIONS,
    add_inputs,
    add_page,
    add_source,
    emit,
    given_inputs,
    gives_inputs,
    load_model,
    prepare_page,
    write_page,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "artifact",
        metavar="ARTIFACT",
        help="a .pt2 (loading one can run code), .onnx, .xml, .pte or .gguf file, a folder of "
        "them, a running server as http://HOST:PORT, or a backend: transformers, pt2, onnx, "
        "openvino, executorch, mlx, mlx-lm, llamacpp, vllm, sglang, nemo",
    )
    add = parser.add_argument
    add("--backend", metavar="NAME", help="what runs the artifact, where its suffix does not say")
    add("--precision", choices=PRECISIONS, help="to run a backend in, or that an artifact uses")
    add(
        "--declare",
        action="append",
        default=[],
        metavar="NAME",
        help="what the backend does on purpose, such as fp8-kv-cache",
    )
    add(
        "--correct",
        action="append",
        default=[],
        metavar="NAME",
        help="repair or declare one of the backend's known deviations, or `all`",
    )
    add("--gradients", action="store_true", help="judge a trainer's backward pass too")
    add(
        "--python", metavar="PATH", help="the interpreter of an engine's or a trainer's environment"
    )
    add("--ranks", type=int, default=1, metavar="N", help="a serving engine's tensor parallelism")
    add("--page-size", type=int, metavar="N", help="of a serving engine's cache, in tokens")
    add(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="for a serving engine to load and for each of its runs, or for a server's reply (600)",
    )
    add("--names", type=Path, metavar="JSON", help="a foreign graph's names -> ours")
    add("--examples", type=int, metavar="N", help="shapes to draw after the standard ones (8)")
    add("--input-seed", type=int, default=0, metavar="N", help="of the drawn inputs (default 0)")
    add_inputs(parser)
    add_page(parser)
    add("--no-shrink", action="store_true", help="report failures at the size they were found")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where failures and a server's replies are saved (default kimi-ref-failures)",
    )


@contextmanager
def _no_hypothesis_folder() -> Iterator[None]:
    """Even without a database, Hypothesis would leave its caches in the working directory."""
    from hypothesis.configuration import set_hypothesis_home_dir

    with TemporaryDirectory(prefix="kimi-ref-") as scratch:
        set_hypothesis_home_dir(scratch)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)


def run(args: argparse.Namespace) -> int:
    from kimi_ref.backends import check
    from kimi_ref.backends.checking.reproduction import FAILURES
    from kimi_ref.backends.http.client import is_address

    prepare_page(args)
    model = load_model(args)
    replays = args.inputs and not args.images and not is_address(args.artifact)
    with _no_hypothesis_folder():
        result = check(
            model,
            args.artifact,
            backend=args.backend,
            precision=args.precision,
            declare=[name for names in args.declare for name in names.split(",")],
            correct=args.correct,
            names=args.names,
            examples=args.examples,
            seed=args.input_seed,
            inputs=args.inputs
            if replays
            else given_inputs(args, model)
            if gives_inputs(args)
            else None,
            shrink=not args.no_shrink,
            out=args.out or (None if replays else FAILURES),
            python=args.python,
            gradients=args.gradients,
            page_size=args.page_size,
            ranks=args.ranks,
            time_limit=args.time_limit,
        )
    write_page(args, result.report)
    emit(args, result, result.to_dict())
    return EXIT_STATUS[result.verdict]
