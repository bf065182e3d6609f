"""The scheduler's side: it decides what is loaded and saved, and never waits for a tier."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvcompress.connectors.paged.hooks import namespace_for
from kvcompress.connectors.vllm.backlog import Backlog
from kvcompress.connectors.vllm.eras import Eras
from kvcompress.connectors.vllm.events import Announcer
from kvcompress.connectors.vllm.lookups import Answer, Lookup, Lookups
from kvcompress.connectors.vllm.lossy_blocks import Held, LossyBlocks
from kvcompress.connectors.vllm.messages import IDLE_WAIT, Greeting, Orders, Transfer, WorkerReport
from kvcompress.connectors.vllm.settings import Settings, log
from kvcompress.connectors.vllm.versions import block_sizes
from kvcompress.connectors.vllm.wishes import Wishes, key_ids, media_settings_of, sure_end, wishes_of
from kvcompress.core.quantities import parse_duration, parse_size
from kvcompress.storage.keys import ENTRY_TOKENS, Chain, entry_start

# A prompt is saved at the writers' pace if it would fill so much of their queue.
_PACED_SHARE = 4
_BETWEEN_LOOKUPS = 0.02
_SOURCES = {"MemoryTier": CacheHitSource.HOST, "DiskTier": CacheHitSource.DISK}


@dataclass
class _Tracked:
    request: Any
    wishes: Wishes
    owner: int
    deadline: float  # for a prefill server's entries
    preemptions: int = 0
    lookup: Lookup | None = None
    next_lookup: float = 0.0
    found: Answer | None = None
    is_offered: bool = False  # vLLM has its answer, and has not yet found blocks for it
    loading: range = range(0)
    loaded_lossy: bool = False
    lossy: bool | None = None  # None until it is first computed after being admitted
    computed: int = 0
    saved: int = 0
    saved_state: int = 0
    is_behind: bool = False  # its blocks hold what the queues had no room for
    is_finished: bool = False


class Scheduler:
    def __init__(self, settings: Settings, config: Any, manager: Any) -> None:
        """`config` is vLLM's `VllmConfig`, and `manager` its `KVCacheManager`."""
        self._settings, self._config, self._manager = settings, config, manager
        workers = config.parallel_config.world_size
        self.lookups, self.counts = Lookups(settings, workers), Counter[str]()
        self.tracked: dict[str, _Tracked] = {}
        self._sizes = block_sizes(manager.kv_cache_config)
        self._lossy, self._backlog, self._eras = LossyBlocks(self._sizes), Backlog(workers), Eras(workers)
        self._media_settings = media_settings_of(config)
        self._greeting: Greeting | None = None
        self._announcer: Announcer | None = None
        self._window = self._lookahead = 0
        self._loads: list[Transfer] = []
        self._owners, self._steps = count(), count()
        self._awaits_report = False

    @property
    def has_work(self) -> bool:
        """Workers report only while the engine steps."""
        return not self._greeting or self._backlog.is_moving or bool(self._announcer and self._announcer.is_busy)

    def add(self, request: Any) -> None:
        # Another engine may have written a shared memory tier while this one did not step.
        self._awaits_report |= self.lookups.finder.needs_reports and not self.tracked
        deadline = time.monotonic() + parse_duration(self._settings.remote_wait)
        state = self.tracked[request.request_id] = _Tracked(request, Wishes(), next(self._owners), deadline)
        self._set_wishes(state, wishes_of(request, self._settings, self._config))

    def remove(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks are still needed, and the `kv_transfer_params` of its reply."""
        if (state := self.tracked.pop(request.request_id, None)) is None:
            return False, None
        if state.lookup:
            state.lookup.answer.cancel()
        # vLLM also aborts a request that has met a stop string.
        was_answered = request.status != RequestStatus.FINISHED_ABORTED or request.num_output_tokens
        if state.is_behind and was_answered and state.preemptions == request.num_preemptions:
            state.computed = min(state.computed, request.num_tokens - 1)  # beyond lie rejected drafts
            state.is_finished, self.tracked[request.request_id] = True, state
        return state.is_finished, self._reply(state)

    def tokens_to_load(self, request: Any, computed: int) -> int | None:
        """Beyond the `computed` that vLLM has itself. None while that is not known."""
        state = self.tracked[request.request_id]
        if state.preemptions != request.num_preemptions:
            state.preemptions, state.lookup, state.found = request.num_preemptions, None, None
            state.is_behind = False
        if state.found is None and not state.wishes.reason and not self._settle_lookup(state, computed):
            return None
        state.is_offered = True
        tokens = self._rounded(sure_end(request, state.found.tokens)) if state.found and state.wishes.load else 0
        is_cut_state = self._greeting and self._greeting.state_groups and state.found and tokens != state.found.tokens
        state.loading = range(computed, computed if is_cut_state else max(tokens, computed))
        return len(state.loading)

    def admit(self, request: Any, external_tokens: int) -> None:
        state = self.tracked[request.request_id]
        if state.found and state.wishes.load and request.num_computed_tokens == 0:
            self.counts["requests"] += 1
            self.counts["requested_tokens"] += request.num_tokens - 1 - state.loading.start
            if state.found.miss:
                self.counts[f"misses:{state.found.miss}"] += 1
        state.lossy, state.is_offered = None, False
        if external_tokens and state.found:
            self._loads.append(self._transfer(state, state.loading)._replace(plans=state.found.plans))
        else:
            state.loading = range(0)

    def sources(self, request: Any) -> dict[CacheHitSource, int]:
        """The tokens of its load, by the kind of tier that its plan takes them from."""
        state, sources = self.tracked[request.request_id], Counter[CacheHitSource]()
        position = state.loading.start
        for replica in state.found.plans[0].replicas if state.found else ():
            reached = min(max(replica.chunk.end, position), state.loading.stop)
            source = _SOURCES.get(self.lookups.finder.kinds[replica.tier], CacheHitSource.EXTERNAL_UNSPECIFIED)
            sources[source] += reached - position
            position = reached
        return dict(+sources)

    def orders(self, output: Any) -> Orders:
        """`output` is this step's `SchedulerOutput`, whose requests come in the order in which they got blocks."""
        orders, self._loads = Orders(next(self._steps), self._loads), []
        orders.waits_for_room = self._settings.wait_to_save
        wants_blocks = any(state.is_offered for state in self.tracked.values())
        for request_id, tokens in output.num_scheduled_tokens.items():
            state = self.tracked[request_id]
            held, computed = self._held(request_id), state.request.num_computed_tokens
            if state.lossy is None:
                self._lossy.note_copied(output.kv_cache_block_copies or ())
                state.lossy = self._lossy.any_in(held, range(computed))
            self._lossy.note_written(held, range(computed, computed + tokens), state.lossy)
            state.computed = computed + tokens
            if state.wishes.save and state.found is None:  # vLLM does not wait for a request that may not load
                self._settle_lookup(state, computed)
            self._order_save(orders, state)
            for end, blocks in self._wanted_states(state, self._offers(output, state, tokens)).items():
                self._order_state(orders, state, end, blocks)
            self._order_protection(orders, state)
        for state in [state for state in self.tracked.values() if state.is_finished]:
            self._order_save(orders, state, is_last=wants_blocks)
            self._order_protection(orders, state)
            if not state.is_behind:
                orders.released.add(self.tracked.pop(state.request.request_id).request.request_id)
        orders.weighing = self._eras.take_question()
        if not output.num_scheduled_tokens:
            orders.idle = all(state.request.status != RequestStatus.RUNNING for state in self.tracked.values())
            if orders.idle and not orders.loads:
                self.lookups.await_one(IDLE_WAIT)
        return orders

    def update(self, output: Any) -> None:
        """`output` is the workers' `KVConnectorOutput`. A load is finished once it is so on all of them."""
        for report in output.kv_connector_worker_meta.workers if output.kv_connector_worker_meta else ():
            self._take_report(report)
        for request_id in self.tracked.keys() & (output.finished_recving or ()):
            state = self.tracked[request_id]
            if not state.loading or not state.found:  # it was another connector's load
                continue
            if request_id in output.failed_recving:
                # Trying again could go on for ever. Saving everything mends what was lost.
                state.wishes, state.found = state.wishes._replace(load=False), Answer(state.found.adapter)
                state.saved = state.saved_state = 0
                self.counts["failed_loads"] += 1
            else:
                self._lossy.note_written(self._held(request_id), state.loading, state.loaded_lossy)
                self.counts["hit_tokens"] += len(state.loading)
                self._announce(state, state.found.end)
            state.loading, state.loaded_lossy = range(0), False

    def take_events(self) -> list[Any]:
        return self._announcer.take() if self._announcer else []

    def reset(self) -> None:
        """The weights may be about to change, so requests under way can neither load nor save any more."""
        if self._settings.keep_after_reset:
            self.counts["resets:kept"] += 1
            return
        pool = self._manager.block_pool  # while any block is in use, vLLM keeps its own cache
        self._eras.reset(keeps_blocks=pool.get_num_free_blocks() < pool.num_gpu_blocks - 1)
        for state in self.tracked.values():
            if state.computed or state.loading:
                self._set_wishes(state, Wishes(reason="reset"))
            else:
                state.lookup, state.found = None, None

    def close(self) -> None:
        self.lookups.close()
        if self._announcer:
            self._announcer.close()

    def _take_report(self, report: WorkerReport) -> None:
        if report.greeting and not self._greeting:
            self._greet(report.greeting)
        if report.memory:
            self.lookups.finder.report(report.worker, report.memory)
            self._awaits_report = False
        for request_id in report.lossy_loads & self.tracked.keys():
            self.tracked[request_id].loaded_lossy = True
        if report.written is not None:
            self._backlog.report(report.worker, report.written)
            if self._announcer:
                self._announcer.check_all()
        if report.weights and (era := self._eras.report(report.worker, *report.weights)) is not None:
            self.lookups.era = era or None
            self.counts["resets:apart" if era else "resets:kept"] += 1
            if era:
                log.info("The weights are no longer the checkpoint's, so this engine's caches are kept apart.")

    def _greet(self, greeting: Greeting) -> None:
        self._greeting, self.lookups.sections = greeting, greeting.sections
        layers = (layer for section in greeting.sections for layer in section.namespace.shape.layers.values())
        self._window = min(filter(None, (layer.window for layer in layers)), default=0)
        self._lookahead = max(section.lookahead for section in greeting.sections)
        self._backlog.size = parse_size(self._settings.queue_size) // max(greeting.token_bytes, 1)
        if getattr(self._config.kv_events_config, "enable_kv_cache_events", False):
            self._announcer = Announcer(self.lookups.finder, greeting.sections[0], self._manager.block_pool)

    def _set_wishes(self, state: _Tracked, wishes: Wishes) -> None:
        if wishes.reason and not state.wishes.reason:
            self.counts[f"bypassed_requests:{wishes.reason}"] += 1
        state.wishes = wishes

    def _reply(self, state: _Tracked) -> dict[str, Any] | None:
        """A decode server that is given this waits for the entries, which are still being written."""
        ours: dict[str, Any] = {"error": state.wishes.error} if state.wishes.error else {}
        if not (state.wishes.delivers and self._greeting):
            return {"kvcompress": ours} if ours else None
        prompt = self._rounded(state.request.num_prompt_tokens - 1)
        ours = {"kvcompress": ours | {"expect": state.saved_state if self._greeting.state_groups else prompt}}
        # Two connectors must not give the same key.
        return ours if self._greeting.has_siblings else ours | {"do_remote_prefill": True, "do_remote_decode": False}

    def _settle_lookup(self, state: _Tracked, computed: int) -> bool:
        request, now = state.request, time.monotonic()
        is_ready = self._eras.need() and self._greeting and not (self._awaits_report and state.wishes.load)
        if state.lookup is None and is_ready and now >= state.next_lookup:
            ids = key_ids(request, self._media_settings) if state.wishes.load else None
            state.lookup = self.lookups.start(request, ids)
        if state.lookup is None or not self.lookups.has_ended(state.lookup):
            return False
        answer = self.lookups.answer_to(state.lookup)
        if isinstance(answer, str):
            self._set_wishes(state, Wishes(reason=answer))
            return True
        if max(answer.tokens, computed) < min(state.wishes.expect, request.num_tokens - 1):
            if now < state.deadline and self.lookups.finder.is_shared_tier_up:
                state.lookup, state.next_lookup = None, now + _BETWEEN_LOOKUPS
                return False
            self.counts["missed_handoffs"] += 1
            state.wishes = state.wishes._replace(expect=0)
        state.found, state.saved, state.saved_state = answer, answer.kept, answer.kept
        return True

    def _order_save(self, orders: Orders, state: _Tracked, is_last: bool = False) -> None:
        """What is cut for want of room stays in the request's blocks, and is ordered in a later step."""
        due = self._due(state)
        positions, may_drop = due, self._may_drop(state, is_last)
        if due and not (may_drop or self._settings.wait_to_save):
            if not self._window:
                positions = self._backlog.fitting(due)
            elif state.wishes.delivers or len(self.tracked) == 1:  # a window's blocks do not stay, so the step waits
                orders.waits_for_room = True
            else:
                may_drop = True
        state.is_behind = positions != due
        if positions and positions.stop > state.saved:
            self._order(orders, state, self._transfer(state, positions)._replace(may_drop=may_drop))
            state.saved = positions.stop

    def _may_drop(self, state: _Tracked, is_last: bool = False) -> bool:
        is_awaited = state.wishes.delivers or state.wishes.protect
        is_paced = is_awaited or _PACED_SHARE * state.request.num_prompt_tokens > self._backlog.size
        return not self._settings.wait_to_save and (not is_paced or is_last or self._backlog.is_stuck)

    def _due(self, state: _Tracked) -> range:
        """Whole entries, and the rest of the prompt. It begins with an entry, in case a short one has been lost."""
        request = state.request
        if not (state.wishes.save and state.found and self._greeting):
            return range(0)
        # Decoded values are never encoded again just to fill another tier.
        saved = max(state.saved, state.found.end if state.lossy else 0)
        end = min(state.computed, request.num_tokens)  # vLLM may run ahead of the tokens that it knows
        ends_prompt = saved < request.num_prompt_tokens <= end and not self._greeting.state_groups
        leaves_window = self._window and end - saved >= self._window - 1 - self._config.num_speculative_tokens
        if not (ends_prompt or leaves_window):
            end = min(end, request.num_tokens - self._lookahead)
            end -= end % ENTRY_TOKENS
        end = self._rounded(end)
        return range(saved - saved % ENTRY_TOKENS, end) if end > saved else range(0)

    def _offers(self, output: Any, state: _Tracked, tokens: int) -> Iterable[tuple[int, int, int]]:
        """Recurrent groups, each with a block and the position whose state that holds once this step has run."""
        request, groups = state.request, self._greeting.state_groups if self._greeting else []
        if groups and self._config.cache_config.enable_prefix_caching:
            return list(output.kv_connector_block_state.boundary_state_offloads.get(request.request_id, ()))
        # Without prefix caching vLLM offers none. Its one block then has the state after each chunk of the prompt.
        if groups and 0 <= request.num_prompt_tokens - state.computed <= tokens:
            held = self._held(request.request_id)
            return [(group, held[group][0].block_id, state.computed) for group in groups]
        return ()

    def _wanted_states(self, state: _Tracked, offers: Iterable[tuple[int, int, int]]) -> dict[int, dict[int, int]]:
        """By position, each recurrent group's block."""
        if not (offers and self._greeting and state.wishes.save and state.found):
            return {}
        request, groups = state.request, self._greeting.state_groups
        offered: dict[int, dict[int, int]] = defaultdict(dict)
        for group, block, end in offers:
            offered[end][group] = block
        first = max(state.saved_state, state.found.end if state.lossy else 0)
        return {
            end: blocks
            for end, blocks in sorted(offered.items())
            if first < end <= min(state.computed, request.num_tokens) and len(blocks) == len(groups)
        }

    def _order_state(self, orders: Orders, state: _Tracked, end: int, blocks: dict[int, int]) -> None:
        """An offer holds only for this step. A hit there needs the other layers' entry to end there too."""
        transfer = self._transfer(state, range(entry_start(end), end))
        for group, block in blocks.items():
            transfer.tables[group] = [-1] * ((end - 1) // self._sizes[group]) + [block]
        self._order(orders, state, transfer._replace(with_state=True, may_drop=self._may_drop(state)))
        state.saved_state = end if end < state.request.num_prompt_tokens else state.saved_state

    def _order_protection(self, orders: Orders, state: _Tracked) -> None:
        prompt = state.request.num_prompt_tokens
        if (
            state.wishes.protect
            and state.wishes.save
            and state.found
            and state.computed >= prompt
            and not state.is_behind
        ):
            orders.protections.append(self._transfer(state, range(prompt)))
            state.wishes = state.wishes._replace(protect=False)

    def _order(self, orders: Orders, state: _Tracked, save: Transfer) -> None:
        orders.saves.append(save)
        self._backlog.add(orders.step, save.end - save.start)
        if save.with_state or not (self._greeting and self._greeting.state_groups):
            self._announce(state, save.end)

    def _announce(self, state: _Tracked, end: int) -> None:
        if self._announcer and state.found:
            namespace = namespace_for(self.lookups.sections[0].namespace, _salt_of(state), state.found.adapter)
            self._announcer.watch(state.request, Chain(namespace, key_ids(state.request, self._media_settings)), end)

    def _rounded(self, end: int) -> int:
        return end - end % (self._greeting.granule if self._greeting else 1)

    def _held(self, request_id: str) -> Held:
        held: Held = self._manager.get_blocks(request_id).blocks
        return held

    def _transfer(self, state: _Tracked, positions: range) -> Transfer:
        request = state.request
        tables = [
            [-1 if block.is_null else block.block_id for block in held] for held in self._held(request.request_id)
        ]
        return Transfer(
            request.request_id,
            key_ids(request, self._media_settings),
            tables,
            positions.start,
            positions.stop,
            _salt_of(state),
            state.found.adapter if state.found else None,
            bool(state.lossy),
            state.owner,
        )


def _salt_of(state: _Tracked) -> str | None:
    return state.request.cache_salt or None
