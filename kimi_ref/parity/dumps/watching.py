"""Hooks that watch any torch model without changing its results, and that are taken off again."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from torch import nn

from kimi_ref.common.op import Op
from kimi_ref.weights.part import unwrapped

# One expert sees only its own tokens. Of a wrapper and what it wraps, the wrapper gives the result.
_UNWATCHED = re.compile(
    r"(^|\.)(experts\.\d+|lora_|original_module)"
    r"|\.(base_layer|_orig_mod|_\w+_wrapped_module|modules_to_save(\.\w+)?)$"
)


def innermost(model: nn.Module) -> nn.Module:
    """The model inside whatever PEFT, DDP, FSDP or torch.compile have wrapped around all of it."""
    for path, module in model.named_modules():
        if path and not unwrapped(f"{path}.") and next(module.children(), None) is not None:
            return innermost(module)
    return model


@contextmanager
def watch_submodules(
    root: nn.Module, prefix: str, before: Callable[..., None], after: Callable[..., None]
) -> Iterator[None]:
    """Call `before(paths, module, args, kwargs)` and `after(paths, module, args, output)`.

    `paths` are the module's names below `prefix`; a module that is shared has several.
    """
    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        if not (module is root or isinstance(module, Op | nn.Identity) or _UNWATCHED.search(path)):
            aliases[module].append(unwrapped(path))
    with ExitStack() as hooks:
        for module, paths in aliases.items():
            hook = module.register_forward_pre_hook(partial(before, paths), with_kwargs=True)
            hooks.enter_context(hook)
            hooks.enter_context(module.register_forward_hook(partial(after, paths)))
        yield


@contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have a module run `wrapper(its own forward, *args, **kwargs)`.

    Engines call their model's `forward` directly, which no hook sees.
    """
    forward, own = module.forward, vars(module).get("forward")
    vars(module)["forward"] = wraps(forward)(partial(wrapper, forward))
    try:
        yield
    finally:
        if own:
            vars(module)["forward"] = own
        else:
            del vars(module)["forward"]
