"""Real process groups, over gloo on loopback."""

import os
import socket
import subprocess
import sys

import torch.distributed as dist

from support import processes
from support.servers import free_port

_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def torchrun(ranks, *arguments, check=True):
    """Gives each rank what torchrun would, without the seconds that an interpreter takes to start."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    common = _VARIABLES | {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    each = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(int(ranks))]
    return processes.run_together(arguments, each, check)


def real_torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    command += ["--master-port", free_port(), "--nproc-per-node", ranks, *arguments]
    environment = os.environ | _VARIABLES | {"PYTHONPATH": processes.search_path()}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done
