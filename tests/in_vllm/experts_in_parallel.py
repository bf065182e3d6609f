"""Run by test_parallel.py in a network namespace of its own, since these workers listen on every interface."""

import fcntl
import socket
import struct
import sys
from pathlib import Path

from support import models, vllm_models
from support.engines import greedy
from support.servers import wait_until
from support.vllm_server import serving

import kvcompress as kvc

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    folder, url = (
        vllm_models.save(Path(sys.argv[1], "model"), "qwen3_moe", **vllm_models.EXPERTS),
        f"{sys.argv[1]}/store",
    )
    model = models.load(folder).float()
    arguments = {
        "data_parallel_size": 2,
        "data_parallel_address": "127.0.0.1",
        "worker_cls": "support.vllm_worker.Worker",
    }
    with serving(folder, url, arguments=arguments) as client:
        for rank in range(2):
            ids, (first, second) = (
                models.random_ids(600, rank),
                ({"X-data-parallel-rank": str(r)} for r in (rank, 1 - rank)),
            )
            assert client.complete(ids, "ada", first) == (greedy(model, ids), 0)
            wait_until(lambda ids=ids: kvc.Store(url).lookup(kvc.namespace(model, salt="ada"), ids) == 600)
            assert client.complete(ids, "ada", second) == (greedy(model, ids), 599)
            wait_until(lambda rank=rank: client.metric("hit_tokens_total", engine=str(1 - rank)) == 599)
    print("Each engine hit what the other saved.")


if __name__ == "__main__":
    main()
