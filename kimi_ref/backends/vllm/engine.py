"""vLLM's own scheduler and runner, driven through a workload."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from kimi_ref.backends.serving import stand_ins
from kimi_ref.backends.serving.events import counting, no_events
from kimi_ref.backends.serving.worker import Setup
from kimi_ref.backends.serving.workload import Job, Workload

PREFIX_BLOCK = 16
MAX_REQUESTS = 8


class VllmEngine:
    def __init__(self, setup: Setup) -> None:
        if setup.interpreted:
            from kimi_ref.backends.vllm.without_gpu import prepare_vllm

            prepare_vllm()
        from kimi_ref.backends.vllm.media import skip_image_processors

        skip_image_processors()
        self._setup = setup
        self._llm: Any = None
        self._has_kda = "linear_attn_config" in Path(setup.checkpoint, "config.json").read_text()
        self._load(drafts=0)
        cache, page = self._scheduler().cache_config, self._scheduler().block_size
        self.sizes = {
            "page": page,
            "prefix_block": cache.prefix_match_unit or page,
            "state_page": page * self._has_kda,
        }

    def _scheduler(self) -> Any:
        return self._llm.llm_engine.engine_core.engine_core.scheduler

    @contextmanager
    def _without_free_pages(self, events: Counter[str]) -> Iterator[None]:
        scheduler = self._scheduler()
        pool = scheduler.kv_cache_manager.block_pool
        taken = pool.get_new_blocks(pool.get_num_free_blocks())
        with (
            counting(events, "evictions", pool, "_maybe_evict_cached_block", bool),
            counting(events, "preemptions", scheduler, "_preempt_request"),
        ):
            yield
        pool.free_blocks(taken)

    def _load(self, drafts: int) -> None:
        """Speculation changes the layout of the caches, so it needs an engine of its own."""
        from vllm import LLM

        if self._llm is not None:
            self._llm.llm_engine.engine_core.shutdown()
            self._llm = None
            gc.collect()
        setup, self._drafts = self._setup, drafts
        lookup = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 1}
        self._llm = LLM(
            setup.checkpoint,
            dtype=setup.precision,
            tensor_parallel_size=setup.ranks,
            speculative_config=lookup if drafts else None,
            worker_extension_cls="kimi_ref.backends.vllm.rank.VllmRank",
            enforce_eager=True,  # CUDA graphs skip hooks
            async_scheduling=False,
            enable_prefix_caching=True,
            block_size=setup.page_size or (PREFIX_BLOCK if setup.interpreted else None),
            # KDA's state makes a block long. Any other model refuses a unit that is not its block.
            prefix_match_unit=(setup.page_size or PREFIX_BLOCK) if self._has_kda else None,
            max_model_len=setup.max_tokens + 1 + drafts,
            max_num_batched_tokens=setup.max_tokens,
            max_num_seqs=MAX_REQUESTS,
            load_format="safetensors",
            skip_tokenizer_init=True,
            skip_mm_profiling=True,
            mm_processor_cache_gb=0,
            mm_device_do_normalize=False,
        )
        self._llm.collective_rpc("kimi_ref_correct", args=(setup.corrections,))

    def serve(self, workload: Workload, trace: Path) -> dict[str, int]:
        from vllm import SamplingParams

        from kimi_ref.backends.vllm.media import engine_input

        if workload.drafts != self._drafts:
            self._load(workload.drafts)
        engine = self._llm.llm_engine
        if not engine.reset_prefix_cache():
            raise RuntimeError("blocks of the cache are still held after the last run's requests")
        engine.reset_encoder_cache()
        scheduler, events = self._scheduler(), no_events()
        scheduler.max_num_scheduled_tokens = min(
            workload.chunk or self._setup.max_tokens, self._setup.max_tokens
        )

        def submit(n: int, job: Job) -> None:
            greedy = SamplingParams(
                max_tokens=len(job.answer), temperature=0, ignore_eos=True, detokenize=False
            )
            engine.add_request(str(n), engine_input(job, engine.model_config), greedy)

        def step() -> bool:
            engine.step()
            return engine.has_unfinished_requests()

        self._llm.collective_rpc(
            "kimi_ref_start", args=([job.ids for job in workload.jobs], str(trace))
        )
        workload.drive(submit, step, partial(self._without_free_pages, events))
        for used in self._llm.collective_rpc("kimi_ref_stop"):
            stand_ins.USED.update(used)
        return events
