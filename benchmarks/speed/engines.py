"""vLLM engines that take turns. Each has a process of its own, as vLLM expects."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

from benchmarks.speed.measuring import Unavailable
from benchmarks.speed.workload import Workload
from kvcompress.connectors.transformers.loading import choose_dtypes
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.connectors.vllm import transfer_config
from kvcompress.connectors.vllm.offline import WorkerCalls
from kvcompress.core.dtypes import dtype_name

_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
_started: list[Any] = []


@contextmanager
def engine(workload: Workload, url: str | None, own_tokens: int) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls `work(llm, ...)` in the engine's process. Without a URL it has no connector."""
    if find_spec("vllm") is None:
        raise Unavailable("vLLM is not installed")
    os.environ.update(_ENVIRONMENT)
    dtype, cache_dtype = choose_dtypes(ModelOptions(workload.model))
    cache = workload.cache()
    token_bytes = cache.nbytes // cache.tokens // cache_dtype.itemsize * dtype.itemsize
    arguments = {
        "dtype": dtype_name(dtype),
        "enforce_eager": True,
        "block_size": 32,
        "max_model_len": own_tokens - 64,
        "kv_cache_memory_bytes": own_tokens * token_bytes,
    }
    if url:
        options = {
            "codec": "transform",
            "profile": str(workload.profile_path()),
            "cache_dtype": dtype_name(cache_dtype),
        }
        arguments["kv_transfer_config"] = transfer_config(url, **options)
        arguments["worker_extension_cls"] = f"{WorkerCalls.__module__}.{WorkerCalls.__name__}"
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(_start, workload.model, arguments, workload.threads).result()
        yield lambda work, *given: process.submit(_call, work, *given).result()


def flush(llm: Any) -> None:
    if llm.llm_engine.vllm_config.kv_transfer_config:
        llm.collective_rpc("kvcompress_flush")


def _start(model: str, arguments: dict[str, Any], threads: int) -> None:
    import torch
    from vllm import LLM, SamplingParams

    _started.append(LLM(model, **arguments))
    _started[0].generate({"prompt_token_ids": list(range(300))}, SamplingParams(max_tokens=2), use_tqdm=False)
    flush(_started[0])
    assert torch.get_num_threads() == threads


def _call(work: Callable[..., Any], *given: Any) -> Any:
    return work(_started[0], *given)
