"""A run's inputs as a workload that an engine can be asked to serve."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from kimi_ref.backends.base import Backend
from kimi_ref.backends.engine_inputs import plan_steps
from kimi_ref.backends.serving.workload import Image, Job, Workload, workload_names
from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.vision.geometry import token_counts


def placed_images(config: Config, prompt: list[int], pixels: Tensor, grids: Tensor) -> list[Image]:
    """Each item at the next run of placeholders."""
    assert config.vision
    slots = [n for n, token in enumerate(prompt) if token == config.media_token_id]
    images, counts = [], token_counts(grids, config.vision)
    items = pixels.split(grids.prod(1).tolist())
    for item, grid, count in zip(items, grids.tolist(), counts, strict=True):
        own, slots = slots[:count], slots[count:]
        if len(own) < count or own[-1] - own[0] != count - 1:
            raise InputError("input_ids: each item needs its placeholders together, in the prompt")
        images.append(Image(item, tuple(grid), own[0], count))
    return images


def _one_request(backend: Backend, inputs: Mapping[str, Tensor]) -> Workload:
    """A trace's ordinary inputs. The later steps become the answer."""
    steps, config = plan_steps(backend.name, backend.model, inputs), backend.model.config
    if not steps or len(inputs["input_ids"]) > 1:
        raise InputError(f"input_ids: {backend.name} takes one sequence, or traffic")
    ids, end, images = inputs["input_ids"][0].tolist(), steps[0][1], []
    if "pixel_values" in inputs:
        images = placed_images(config, ids[:end], inputs["pixel_values"], inputs["grid_thws"])
    return Workload((Job(ids[:end], [*ids[end:], 0], images=tuple(images)),))


def _excesses(backend: Backend, workload: Workload) -> Iterator[str]:
    able, vocabulary = backend.capabilities, range(backend.model.config.text.vocab_size)
    if min(workload.chunk, workload.drafts) < 0 or not workload.jobs:
        yield "a negative size, or no request"
    if workload.drafts and not able.drafts:
        yield "drafts with this model"
    for job in workload.jobs:
        if not (job.prompt and job.answer and all(token in vocabulary for token in job.ids)):
            yield "an empty request, or ids outside the vocabulary"
        if len(job.ids) - 1 > (able.max_tokens or len(job.ids)):
            yield f"more than {able.max_tokens} tokens"
        if job.images and not able.images:
            yield "images"
        if any(image.grid[0] > 1 for image in job.images) and not able.clips:
            yield "clips"


def checked_workload(backend: Backend, inputs: Mapping[str, Tensor]) -> Workload:
    try:
        workload = Workload.of(inputs) if workload_names(inputs) else _one_request(backend, inputs)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"inputs: the workload is damaged: {error!r}") from error
    if excess := next(_excesses(backend, workload), None):
        raise InputError(f"inputs: {backend.name} does not take {excess}")
    return workload
