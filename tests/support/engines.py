"""Real vLLM engines, on loopback, with usage reporting off."""

import gc
import os
from collections import Counter
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch

from support import processes

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONPATH": processes.search_path(),
}
os.environ.update(ENVIRONMENT)
torch.cpu._is_amx_tile_supported = lambda: False  # vLLM then packs bfloat16 blocks in a way that we refuse
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
processes.fork_instead_of_spawning()

from kvcompress.connectors.vllm import transfer_config  # noqa: E402
from kvcompress.connectors.vllm.offline import WorkerCalls  # noqa: E402

BLOCK = 32
ARGUMENTS = {"enforce_eager": True, "max_model_len": 1024, "block_size": BLOCK, "kv_cache_memory_bytes": 64 << 20}
ON_RANKS = {"distributed_executor_backend": "mp", "worker_cls": "support.vllm_worker.Worker"}
# vLLM's CPU kernels take no narrower heads.
WIDE = {"hidden_size": 128, "head_dim": 32}
FINE = "transform:step=0.00002"  # too fine to tip a near tie between tokens


class Engine:
    def __init__(self, llm):
        self.llm = llm
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        self.connector = getattr(_ours(self.scheduler.connector), "scheduler", None)

    def sampling(self, tokens=8, wishes=None, **options):
        from vllm import SamplingParams

        extra = None if wishes is None else {"kv_transfer_params": {"kvcompress": wishes}}
        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, extra_args=extra, **options)

    def run_all(self, prompts, salt=None, lora=None, media=None, **options):
        """Each prompt's result. Saves are done on return, and vLLM's own prefix cache is kept."""
        requests = [{"prompt_token_ids": _listed(ids)} | ({"cache_salt": salt} if salt else {}) for ids in prompts]
        requests = [request | ({"multi_modal_data": media} if media else {}) for request in requests]
        before = self.counts["hit_tokens"]
        results = self.llm.generate(requests, self.sampling(**options), use_tqdm=False, lora_request=lora)
        self.loaded = self.counts["hit_tokens"] - before
        self.settle()
        return results

    def settle(self):
        """Steps on, as a server does, until its saves are done."""
        while self.connector and self.scheduler.has_requests():
            self.llm.llm_engine.step()

    def run(self, ids, fresh=True, **options):
        """The reply. `loaded` is then what the connector loaded, and `computed` what vLLM computed of the prompt."""
        if fresh:
            assert self.llm.reset_prefix_cache()
        (result,) = self.run_all([ids], **options)
        self.computed = len(ids) - result.num_cached_tokens
        return list(result.outputs[0].token_ids)

    @property
    def counts(self):
        return self.connector.counts if self.connector else Counter()

    @property
    def worker(self):
        """Of an engine with one rank."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return _ours(get_kv_transfer_group()).worker

    def assert_nothing_left(self):
        self.llm.llm_engine.step()
        assert not self.connector.tracked and not self.scheduler.requests
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1  # one is vLLM's null block


@cache
def prepare_for_many_engines():
    """vLLM expects one engine in a process, and starts another process to look at each new architecture."""
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    registry._run_in_subprocess = lambda call: call()
    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = lambda *_: None
    # Engines in one process share oneDNN's primitives, which on AVX2 can then give wrong products.
    # Weights stay in parameters without it, as on a GPU.
    cpu_kernels()._supports_onednn = False
    if find_spec("vllm._cpu_ops"):
        _give_the_older_kernel_checkpoints()


def cpu_kernels():
    return import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")


def _give_the_older_kernel_checkpoints():
    """vLLM 0.36 has the gated delta rule keep a state from inside a step, which 0.32's kernel cannot."""

    def delta_rule(checkpoint_offsets=None, checkpoint_slots=None, **given):
        kernel, states = torch.ops._C.chunk_gated_delta_rule_cpu, given["initial_state"]
        for row, offset in enumerate(() if checkpoint_offsets is None else checkpoint_offsets.tolist()):
            if offset and (slot := checkpoint_slots[row : row + 1]):
                states[slot] = states[given["initial_state_indices"][row]].clone()
                start = int(given["cu_seqlens"][row])
                early = {
                    name: given[name][:, start : start + offset] for name in ("query", "key", "value", "g", "beta")
                }
                early |= {"cu_seqlens": torch.tensor([0, offset]).int(), "initial_state_indices": slot.int()}
                kernel(*(given | early).values(), 1e-5)
        return kernel(*given.values(), 1e-5)

    cpu_kernels().chunk_gated_delta_rule_cpu = delta_rule


@contextmanager
def engine(model, stores, arguments=(), transfer=(), **options):
    """One at a time in a process. With no `stores` it has no connector."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

    prepare_for_many_engines()
    llm = None
    try:
        with _without_collections():
            llm = LLM(
                str(model),
                kv_transfer_config=stores and transfer_config(stores, **options) | dict(transfer),
                # Named through this module, so that the connector takes the engine for a user's. vLLM would refuse a
                # subclass once one of our commands has run in this process.
                worker_extension_cls=f"{__name__}.{WorkerCalls.__name__}",
                **{"dtype": "float32"} | ARGUMENTS | dict(arguments),
            )
        yield Engine(llm)
    finally:
        with _without_collections():
            if llm:
                llm.llm_engine.engine_core.shutdown()
            ensure_kv_transfer_shutdown()
            cleanup_dist_env_and_memory()
        gc.collect()


def _without_collections():
    """vLLM collects all garbage six times in an engine's life, which takes most of a tiny engine's time."""
    return mock.patch.object(gc, "collect", lambda *_: 0)


def greedy(model, ids, tokens=8):
    """Transformers' reply, with no cache of ours."""
    output = model.generate(torch.as_tensor(ids)[None], max_new_tokens=tokens, do_sample=False, eos_token_id=None)
    return output[0, len(ids) :].tolist()


def _ours(connector):
    return next((one for one in getattr(connector, "sub_connectors", [connector]) if hasattr(one, "_settings")), None)


def _listed(ids):
    return torch.as_tensor(ids).tolist()
