"""The names under which a dump holds a training step, beside its forward pass.

    X.grad       the gradient at a tap, or of a parameter
    X.no_grad    X's shape, if no gradient arrived
    X.frozen     a parameter's shape, if it is not trained
    X.again      a second value that should equal X: a recomputation's, or another rank's

`loss` holds each micro-batch's loss, and `loss.grad` the factor that its backward pass began with.
`micro_batches` counts the ids of each.
"""

GRAD, NO_GRAD, FROZEN, AGAIN = ".grad", ".no_grad", ".frozen", ".again"
LABELS = ("labels", "shift_labels")  # each token's own id, or that of the token after it
LOSS, MICRO_BATCHES = "loss", "micro_batches"


def split_suffix(name: str) -> tuple[str, str]:
    """What a name is about, and which of the suffixes above it has, if any."""
    for suffix in (GRAD + AGAIN, GRAD, NO_GRAD, FROZEN, AGAIN):
        if name.endswith(suffix):
            return name.removesuffix(suffix), suffix
    return name, ""


def is_of_training(name: str) -> bool:
    return name in (*LABELS, LOSS, MICRO_BATCHES) or bool(split_suffix(name)[1])
