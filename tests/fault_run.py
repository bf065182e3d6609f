"""Four processes use one store while writers are killed, files are damaged, and Redis is stopped, paused and filled.

    python tests/fault_run.py [--operations 100000] [--cluster]

It fails on a wrong cache, a hang, an exception that reaches a caller, or a tier over its cap. The seed fixes the
operations and the order of faults, but not how they interleave.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from support import servers
from support.caches import synthetic_profile
from support.stores import LOSSY, NAMESPACE, cache_for, tokens

import kvcompress as kvc

WORKERS, CAP, MEMORY_CAP, HANG_SECONDS = 4, 3_000_000, 400_000, 60
COUNTS = ("operations", "gets", "hit tokens", "lossy hits", "memory", "disk", "redis", "damaged", "errors", "failures")


class Worker:
    """Even-numbered workers are exact; the others keep lossy entries in Redis, and compute on top of them."""

    def __init__(self, number, seed, folder, redis_url, counts):
        self.exact, self.rng, self.counts = number % 2 == 0, random.Random(seed), counts
        urls = [f"memory://?size={MEMORY_CAP}", f"{folder}/disk?size={CAP}", f"{redis_url}?size={CAP}&ttl=10m"]
        urls[2] += "" if self.exact else f"&codec={LOSSY}"
        self.store = kvc.Store(urls, profile=folder / "profile", timeout=0.5, queue_size="1MB")
        self.sequences = [tokens(1100, seed) for seed in range(30)]
        for sequence in self.sequences[::2]:
            sequence[:300] = self.sequences[0][:300]
        self.spaces = [kvc.Namespace.of(NAMESPACE.shape, salt=salt) for salt in ("a", "b")]
        self.reported = Counter()

    def count(self, name, amount=1):
        self.counts[COUNTS.index(name)] += amount

    def operate(self):
        rng = self.rng
        ids = self.sequences[int(30 * rng.random() ** 3)][: rng.choice([40, 90, 256, 300, 420, 600, 700, 1100])]
        tenant, choice = rng.random() < 0.2, rng.random()
        space, truth = self.spaces[tenant], cache_for(ids, shift=tenant)
        if choice < 0.25:
            assert 0 <= self.store.lookup(space, ids) <= len(ids)
        elif choice < 0.4:
            self.store.put(truth, space, block=choice < 0.35)
        elif choice < 0.41:
            self.store.flush()
            assert sum(item.size for item in self.store._tiers[0]._tier.scan()) <= MEMORY_CAP
            self.report()
        else:
            hit = self.store.get(space, ids)
            self.check(hit, truth)
            if choice < 0.6 and hit.tokens < len(ids):
                # Derived values differ from exact ones, so that an exact reader would notice them.
                fresh = truth.select(start=hit.tokens).copy()
                for tensor in fresh.parts() if hit.layout.lossy else ():
                    tensor += 0.03
                cache = kvc.KVCache(fresh.layers, start=hit.tokens, model=NAMESPACE.model, lossy=hit.layout.lossy)
                self.store.put(cache, space, ids)
        self.count("operations")

    def check(self, hit, truth):
        assert not (hit.layout.lossy and self.exact), "an exact reader got lossy values"
        assert hit.token_ids.equal(truth.token_ids[: hit.tokens])
        for found, expected in zip(hit.parts(), truth.select(end=hit.tokens).parts(), strict=True):
            close = hit.layout.lossy and hit.tokens and (found.float() - expected.float()).abs().max() < 0.25
            assert close or found.equal(expected), "a wrong cache"
        self.count("gets"), self.count("hit tokens", hit.tokens), self.count("lossy hits", hit.layout.lossy)

    def report(self):
        tiers = self.store.stats().tiers
        now = Counter(dict(zip(("memory", "disk", "redis"), (tier.hit_tokens for tier in tiers), strict=True)))
        now.update(damaged=sum(tier.damaged for tier in tiers), errors=sum(tier.errors for tier in tiers))
        for name, amount in (now - self.reported).items():
            self.count(name, amount)
        self.reported = now
        assert not self.store.stats().failed_writes, "a background write raised"


def is_done(everyones, target):
    """A short run goes on, within reason, until every kind of hit and fault has been seen."""
    *totals, _ = map(sum, zip(*everyones, strict=True))
    return totals[0] >= (target if all(totals) else 5 * target)


def work(number, seed, folder, redis_url, everyones, target):
    counts = everyones[number]
    logging.disable(logging.WARNING)
    try:
        worker = Worker(number, seed, folder, redis_url, counts)
        while not is_done(everyones, target):
            worker.operate()
        worker.store.close()
        worker.report()
    except Exception:
        traceback.print_exc()
        counts[COUNTS.index("failures")] += 1


def damage_file(folder, rng, truncate):
    """Usually an entry, and sometimes the index."""
    files = [path for path in (folder / "disk").rglob("*") if path.is_file() and path.name != "lock"]
    if rng.random() < 0.1:
        files = [path for path in files if path.name == "index.sqlite"]
    for path in rng.sample(files, min(len(files), 8)):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            at = rng.randrange(max(os.fstat(file.fileno()).st_size, 1))
            if truncate:
                file.truncate(at)
            elif byte := os.pread(file.fileno(), 1, at):
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << rng.randrange(8)]), at)


def disturb_redis(node, fault, seconds):
    begin, end = {
        "stop": (node.stop, node.start),
        "pause": (node.pause, node.resume),
        "fill": (node.fill, node.make_room),
    }[fault]
    begin()
    time.sleep(seconds)
    end()


def run(args, folder, server):
    rng, context = random.Random(args.seed), multiprocessing.get_context("fork")
    counts = [context.RawArray("q", len(COUNTS)) for _ in range(WORKERS)]  # no lock for a killed worker to hold

    def start(number):
        process = context.Process(target=work, args=(number, rng.random(), folder, server.url, counts, args.operations))
        process.start()
        return process

    workers, faults, problems = [start(number) for number in range(WORKERS)], Counter(), []
    progress = [(0, time.monotonic())] * WORKERS
    kinds = ["kill", "flip", "stop", "kill", "truncate", "pause", "kill", "flip", "truncate", "fill"]
    for fault in itertools.cycle(kinds):
        time.sleep(args.pace * rng.uniform(0.5, 1.5))
        for number, worker in enumerate(workers):
            if counts[number][0] > progress[number][0] or not worker.is_alive():
                progress[number] = counts[number][0], time.monotonic()
            if time.monotonic() - progress[number][1] > HANG_SECONDS:
                problems.append(f"worker {number} hung")
            if worker.exitcode:
                problems.append(f"worker {number} ended with status {worker.exitcode}")
        if problems or not any(worker.is_alive() for worker in workers):
            break
        faults[fault] += 1
        if faults.total() % 50 == 0:
            print(f"{sum(each[0] for each in counts)} operations so far", file=sys.stderr)
        if fault == "kill":
            number = rng.randrange(WORKERS)
            workers[number].kill(), workers[number].join()
            workers[number] = start(number)
        elif fault in ("flip", "truncate"):
            damage_file(folder, rng, fault == "truncate")
        else:
            disturb_redis(rng.choice(getattr(server, "nodes", [server])), fault, rng.uniform(0.5, 3) * args.pace)
    for worker in workers:
        worker.kill(), worker.join()

    totals = dict(zip(COUNTS, map(sum, zip(*counts, strict=True)), strict=True))
    sizes = {
        "disk": sum(p.stat().st_size for p in (folder / "disk").rglob("*") if p.is_file()),
        "redis": server.stored_bytes(),
    }
    print(f"faults: {dict(faults)}\ncounts: {totals}\nbytes held, of {CAP}: {sizes}")
    problems += [f"{name} is over its cap" for name, size in sizes.items() if size > CAP]
    problems += ["a worker failed"] * bool(totals["failures"])
    # A run in which nothing hit, or no fault was felt, would prove nothing.
    problems += [f"no {name}" for name in COUNTS[:-1] if not totals[name]]
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pace", type=float, default=1.0, help="seconds between faults")
    parser.add_argument("--cluster", action="store_true", help="three Redis nodes in place of one")
    args = parser.parse_args()
    torch.set_num_threads(1)  # also makes forking safe
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["KVCOMPRESS_HOME"] = str(folder / "home")
        synthetic_profile().save(folder / "profile")
        server = (servers.Cluster if args.cluster else servers.Server)(folder / "redis")
        try:
            problems = run(args, folder, server)
        finally:
            server.stop()
    sys.exit("; ".join(problems) if problems else 0)


if __name__ == "__main__":
    main()
