"""Finding a backend by its name or by the files that it runs, and opening it."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from importlib.util import find_spec
from pathlib import Path

from kimi_ref.backends.base import Backend, Options
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.run.reloading import with_config
from kimi_ref.settings import apply_settings
from kimi_ref.weights.loading.loader import origin_of

GROUP = "kimi_ref.backends"
BUILT_IN = {
    "transformers": "transformers:TransformersBackend",
    "pt2": "pt2:Pt2Backend",
    "onnx": "onnx:OnnxBackend",
    "openvino": "openvino:OpenVinoBackend",
    "executorch": "executorch:ExecuTorchBackend",
    "sglang": "sglang.backend:SGLang",
    "mlx": "mlx:MlxVlm",
    "mlx-lm": "mlx:MlxLm",
    "llamacpp": "llamacpp:LlamaCpp",
    "vllm": "vllm.backend:Vllm",
    "nemo": "nemo.backend:NeMo",
}


def backend_names() -> list[str]:
    """The built-in backends, then those that other packages register."""
    return [*BUILT_IN, *sorted(entry_points(group=GROUP).names - BUILT_IN.keys())]


def get_backend(name: str) -> type[Backend]:
    """A backend's class, whether or not the packages that it needs are installed."""
    if name in BUILT_IN:
        entry = EntryPoint(name, f"kimi_ref.backends.{BUILT_IN[name]}", GROUP)
    elif name in (registered := entry_points(group=GROUP)).names:
        entry = registered[name]
    else:
        raise InputError(f"{name}: no such backend; there are {', '.join(backend_names())}")
    try:
        found = entry.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{name}: cannot load {entry.value}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise InputError(f"{name}: {entry.value} is not a subclass of kimi_ref.backends.Backend")
    return found


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # it may come from a checkout, or as `onnxruntime-gpu` does
        return "unknown" if find_spec(package.replace("-", "_")) else None


def install_command(backend: type[Backend]) -> str:
    extra = backend.extra or (backend.name if backend.name in BUILT_IN else None)
    return "pip install " + (f"'kimi-ref[{extra}]'" if extra else " ".join(backend.packages))


def missing_packages(backend: type[Backend]) -> str | None:
    """What a backend lacks and how to get it; None if it can run."""
    absent = [package for package in backend.packages if not installed_version(package)]
    return f"needs {' and '.join(absent)}; {install_command(backend)}" if absent else None


def backends_for(path: Path) -> list[str]:
    """The backends that run this file, or files in this folder. Built-in ones have first claim."""
    suffixes = {file.suffix for file in (path.glob("[!.]*") if path.is_dir() else [path])}
    if built_in := [name for name in BUILT_IN if suffixes & {*get_backend(name).suffixes}]:
        return built_in
    return [name for name, theirs in _registered_suffixes(tuple(sys.path)) if suffixes & theirs]


@cache  # by the import path, since looking for entry points reads every installed package
def _registered_suffixes(_: tuple[str, ...]) -> list[tuple[str, set[str]]]:
    found = []
    for name in backend_names()[len(BUILT_IN) :]:
        with suppress(InputError):  # a broken backend matters only when it is named
            found.append((name, set(get_backend(name).suffixes)))
    return found


def resolve(target: str | os.PathLike[str], backend: str | None) -> tuple[str, Path | None]:
    """A file, a folder or a backend's name -> the backend's name and its artifact."""
    path = Path(target)
    try:
        exists = bool(os.fspath(target)) and path.exists()
        runners = backends_for(path) if exists else []
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    # An export in a folder named `onnx` is judged, not made afresh.
    if target in backend_names() and not runners and not (exists and backend):
        if backend not in (None, target):
            raise InputError(f"backend: {backend} was asked for, but {target} is a backend too")
        return str(target), None
    if not exists:
        raise InputError(
            f"{target}: neither a file, a folder nor one of {', '.join(backend_names())}"
        )
    if backend or len(runners) == 1:
        return backend or runners[0], path
    if runners:
        raise InputError(f"{path}: holds files for {' and '.join(runners)}; choose with --backend")
    suffixes = ", ".join(suffix for name in BUILT_IN for suffix in get_backend(name).suffixes)
    raise InputError(
        f"{path}: not an artifact ({suffixes}) nor a folder of them. For a checkpoint, name the "
        "backend that loads it with --backend; a dump goes to `kimi-ref diff`"
    )


def _undo_deviations(backend: type[Backend], model: Kimi, options: Options) -> tuple[Kimi, Options]:
    """Those with settings are declared to the golden model; the backend is left the others."""
    origin, known = origin_of(model), dict.fromkeys(d.name for d in backend.deviations)
    if unknown := set(options.corrections) - {"all", *known}:
        listed = ", ".join(known) or "none"
        raise InputError(f"correct: {backend.name} has no {min(unknown)}; it is known for {listed}")
    config, repairs = model.config, []
    for deviation in backend.deviations:
        named = not {"all", deviation.name}.isdisjoint(options.corrections)
        if named and (origin is None or origin.release in deviation.releases):
            if deviation.settings:
                config = apply_settings(config, deviation.settings(model.config))
            else:
                repairs.append(deviation.name)
    if config != model.config:
        model = with_config(model, config)
    return model, replace(options, corrections=tuple(repairs))


def open_backend(name: str, model: Kimi, artifact: Path | None, options: Options) -> Backend:
    backend, origin = get_backend(name), origin_of(model)
    if origin and backend.releases and origin.release not in backend.releases:
        raise InputError(f"{name}: has no {origin.release}, only {', '.join(backend.releases)}")
    remote = backend.remote or backend.serves
    if not remote and (
        options.python or options.ranks > 1 or options.time_limit or options.page_size
    ):
        raise InputError(
            f"python, ranks, page size and time limit: are for engines, not for {name}"
        )
    if not remote and (missing := missing_packages(backend)):
        raise InputError(f"{name}: {missing}")
    model, options = _undo_deviations(backend, model, options)
    try:
        return backend(model, artifact, options)
    except ImportError as error:
        raise InputError(f"{name}: {error}; {install_command(backend)}") from error
