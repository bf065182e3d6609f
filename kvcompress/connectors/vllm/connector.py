"""vLLM's interface. One object of this class lives in the scheduler, and one in each worker."""

import sys
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvcompress.connectors.vllm.messages import Greeting, Orders, Report
from kvcompress.connectors.vllm.metrics import Metrics, Sampler, Stats
from kvcompress.connectors.vllm.scheduler import Scheduler
from kvcompress.connectors.vllm.settings import Settings, log, log_as_vllm_does, require_supported
from kvcompress.connectors.vllm.worker import Worker


class KVCompressConnector(KVConnectorBase_V1, SupportsHMA):
    worker: Worker
    scheduler: Scheduler

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(self._kv_transfer_config.kv_connector_extra_config)
        require_supported(vllm_config, kv_cache_config)
        self._sampler: Sampler | None = None
        log_as_vllm_does()
        recomputes = self._kv_transfer_config.kv_load_failure_policy == "recompute"
        is_our_command = str(vllm_config.parallel_config.worker_extension_cls).startswith(f"{__package__}.")
        if role == KVConnectorRole.SCHEDULER and not (recomputes or is_our_command):
            log.warning(
                "vLLM will fail a request whose load fails, as when an entry is evicted just after its lookup. "
                'To compute it instead, add "kv_load_failure_policy": "recompute" to the KV transfer config.'
            )

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if hasattr(self, "worker"):
            self.worker.close()
        if hasattr(self, "scheduler"):
            self.scheduler.lookups.close()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.worker = Worker(self._vllm_config, self._kv_cache_config, self._settings, kv_caches)
        self._sampler = Sampler(f"worker{self.worker.number}")

    def get_handshake_metadata(self) -> Greeting:
        return self.worker.greeting()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """All layers are copied after the forward pass, so that full CUDA graphs can stay on."""

    def wait_for_save(self) -> None:
        # vLLM also calls this while a failed forward pass unwinds, with blocks half written.
        caught_in = getattr(sys.exception(), "__traceback__", None)
        if caught_in is None or not caught_in.tb_frame.f_globals["__name__"].startswith("vllm."):
            self.worker.save(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        finished, failed = self.worker.take_finished()
        if self._sampler and (finished or finished_req_ids):
            self._sampler.hurry()
        return KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def build_connector_worker_meta(self) -> Report | None:
        return self.worker.take_report()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Greeting]) -> None:
        greetings = list(metadata.values())
        self.scheduler = Scheduler(self._settings, self._kv_transfer_config, self._kv_cache_manager, greetings)
        self._sampler = Sampler("scheduler")

    def on_new_request(self, request: Any) -> None:
        self.scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return True

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self.scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self.scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self.scheduler.update(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """No block is held back: what is to be saved has been copied already."""
        self.scheduler.remove(request)
        if self._sampler:
            self._sampler.hurry()
        return False, None

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def reset_cache(self) -> bool:
        log.info("From now on this engine's caches are kept apart, since its weights may have changed.")
        self.scheduler.forget_stored()
        return True

    # In both, and in the front end

    def get_kv_connector_stats(self) -> Stats | None:
        if self._sampler is None or not self._sampler.is_due:
            return None
        if self.role == KVConnectorRole.WORKER:
            return self._sampler.changes(self.worker.store.stats(), {})
        return self._sampler.changes(self.scheduler.lookups.finder.stats(), self.scheduler.counts)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)
