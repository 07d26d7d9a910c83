"""One tensor-parallel rank: SGLang's scheduler, stepped one pass at a time and recorded.

Requests go in as the tokenizer would send them, so there is no server.
"""

import os
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from kimi_ref.backends.recording import record
from kimi_ref.backends.serving import stand_ins
from kimi_ref.backends.serving.events import counting, no_events
from kimi_ref.backends.serving.worker import Setup
from kimi_ref.backends.serving.workload import Job, Workload
from kimi_ref.backends.sglang.batches import batch_segments, dictate
from kimi_ref.backends.sglang.repairs import REPAIRS
from kimi_ref.parity.dumps.traffic import Segment
from kimi_ref.parity.dumps.watching import wrap_forward

RUNNING = 4  # requests at a time
STATES_PER_REQUEST = 5  # of KDA: its own, and those that it saves for the prefix cache


def _arguments(setup: Setup, drafts: int) -> dict[str, Any]:
    pool = 2 * setup.max_tokens
    single_tokens = setup.page_size == 1 or (setup.interpreted and not setup.page_size)
    arguments = {
        "model_path": setup.checkpoint,
        "dtype": setup.precision,
        "tp_size": setup.ranks,
        "skip_tokenizer_init": True,
        "max_running_requests": RUNNING,
        "max_total_tokens": pool,
        "max_mamba_cache_size": RUNNING * STATES_PER_REQUEST,
        "chunked_prefill_size": pool,
        # Hooks run in no graph, and passes are stepped one at a time.
        "disable_decode_cuda_graph": True,
        "disable_prefill_cuda_graph": True,
        "disable_overlap_schedule": True,
        "watchdog_timeout": 1e9,  # `check` has a time limit of its own
        "nccl_port": 1,  # unused; without it, SGLang looks for a free one on every interface
    }
    if setup.interpreted:
        arguments |= {"device": "cpu", "attention_backend": "triton"}
    if setup.page_size:
        arguments["page_size"] = setup.page_size
    if drafts:
        arguments |= {
            "speculative_algorithm": "NGRAM",
            "speculative_num_draft_tokens": drafts + 1,  # it counts the token before them
            # It verifies a tree only in pages of one token. On a GPU, the page is its own choice.
            "speculative_ngram_max_bfs_breadth": 2 if single_tokens else 1,
        }
    return arguments


def _request(number: int, job: Job) -> TokenizedGenerateReqInput:
    sampling = SamplingParams(max_new_tokens=len(job.answer), temperature=0, ignore_eos=True)
    sampling.normalize(None)
    return TokenizedGenerateReqInput(
        rid=str(number),
        input_ids=array("q", job.prompt),
        sampling_params=sampling,
        input_text=None,
        input_embeds=None,
        mm_inputs=None,
        token_type_ids=None,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        token_ids_logprob=None,
        stream=False,
    )


class SGLangRank:
    def __init__(self, setup: Setup, drafts: int, number: int, store: Path) -> None:
        # The ranks meet in a file, since torch's TCP store listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = store.as_uri()
        # These two would leave files in /dev/shm. Every rank is handed the requests itself.
        os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"
        scheduler.create_load_snapshot_writer = lambda *_, **__: None
        # Otherwise it is bfloat16 whatever the model's type, and saving a prefix's state raises.
        os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", setup.precision)

        arguments = ServerArgs(**_arguments(setup, drafts), **self._state_cache(setup))
        arguments.resolve_once()
        place = scheduler.SpawnRanks(world_rank=number, dp_rank=None, gpu_id=number)
        scheduler.publish(arguments, role="scheduler", ranks=place)
        self.scheduler = scheduler.Scheduler(arguments, PortArgs.init_new(arguments))
        self.scheduler.ingest_requests = self._end_after_this_pass
        self.runner, self._most = self.scheduler.tp_worker.model_runner, 2 * setup.max_tokens
        self._cast_stray_weights()
        for name in REPAIRS.keys() & setup.corrections:
            REPAIRS[name](self.runner.model)

    def sizes(self) -> dict[str, int]:
        """KDA's state is saved for reuse only at the end of a kernel's chunk. Otherwise any page
        is reused, and a few tokens show it."""
        page, has_kda = (
            self.scheduler.page_size,
            hasattr(self.runner.req_to_token_pool, "mamba_pool"),
        )
        return {"page": page, "chunk_unit": page, "prefix_block": max(page, 64 if has_kda else 4)}

    @contextmanager
    def _without_free_pages(self, events: Counter[str]) -> Iterator[None]:
        pages, cache = self.scheduler.token_to_kv_pool_allocator, self.scheduler.tree_cache
        taken = pages.alloc(pages.available_size())
        with (
            counting(events, "evictions", cache, "_evict", lambda x: x.num_tokens_evicted > 0),
            counting(events, "preemptions", scheduler, "retract_decode", lambda x: len(x[0])),
        ):
            yield
        pages.free(taken)

    @staticmethod
    def _state_cache(setup: Setup) -> dict[str, str]:
        """SGLang's default way to save KDA's states, which it drops with the overlap schedule."""
        has_kda = "linear_attn_config" in Path(setup.checkpoint, "config.json").read_text()
        return {"mamba_radix_cache_strategy": "extra_buffer"} if has_kda else {}

    def _cast_stray_weights(self) -> None:
        """One of Kimi-Linear's projections ignores `--dtype`, and its product then raises."""
        for name, weight in self.runner.model.named_parameters():
            if name.endswith("fused_fg_b_proj.weight") and weight.dtype != self.runner.dtype:
                weight.data = weight.data.to(self.runner.dtype)
                stand_ins.USED.add("fused_fg_b_proj in config.json's dtype -> cast to the model's")

    def _end_after_this_pass(self, **_: Any) -> None:
        self.scheduler.gracefully_exit = True

    def _step(self) -> bool:
        self.scheduler.gracefully_exit = False
        self.scheduler.run_event_loop()
        return not self.scheduler.is_fully_idle()

    def _submit(self, number: int, job: Job) -> None:
        self.scheduler.process_input_requests([_request(number, job)])

    def _empty_cache(self) -> None:
        """SGLang hands out fresh slots first, so each is made to look as a request left it."""
        if not self.scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("the scheduler still holds requests of the run before")
        pool = self.runner.token_to_kv_pool
        for layer in getattr(pool, "full_kv_pool", pool).kv_buffer:
            layer[1:].fill_(1)  # slot 0 is padding
        if states := getattr(self.runner.req_to_token_pool, "mamba_pool", None):
            for layers in (*states.mamba_cache.conv, states.mamba_cache.temporal):
                layers[:, 1:].fill_(1)

    def serve(self, workload: Workload, trace: Path) -> dict[str, int]:
        self._empty_cache()
        page, events = self.scheduler.page_size, no_events()
        self.scheduler.chunked_prefill_size = -(-(workload.chunk or self._most) // page) * page
        model, slots = self.runner.model, self.runner.req_to_token_pool.req_to_token
        segments: list[Segment] = []

        def traffic(given: Mapping[str, Any]) -> list[Segment]:
            segments[:] = batch_segments(given["forward_batch"], workload.jobs, slots)
            return segments

        def answer(forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            dictate(output.next_token_logits, segments, workload.jobs)
            return output

        with record(model, trace, traffic=traffic), wrap_forward(model, answer):
            workload.drive(self._submit, self._step, partial(self._without_free_pages, events))
        return events
