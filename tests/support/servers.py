"""Real Redis and Valkey servers, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PASSWORD = "s3cr3t/p@ss"


def require_redis():
    if shutil.which("redis-server") is None:
        message = "needs redis-server: `apt-get install redis-server` or `brew install redis`"
        pytest.fail(message) if os.environ.get("KVCOMPRESS_REQUIRE_SERVERS") else pytest.skip(message)


def require_valkey():
    if shutil.which("valkey-server") is None:
        message = "needs valkey-server: `apt-get install valkey-server`, `brew install valkey`, or conda-forge's"
        pytest.fail(message) if os.environ.get("KVCOMPRESS_REQUIRE_SERVERS") else pytest.skip(message)


def _bind(port):
    """A socket that holds the port, or None if it is taken."""
    holder = socket.socket()
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        return None
    return holder


def _own_ports():
    """They lie below those that the kernel hands out. A process owns a block for as long as it holds the first."""
    holders = []
    for first in range(20_000, 32_700, 100):
        if holder := _bind(first):
            holders.append(holder)
            yield from range(first + 1, first + 100)


_ports = _own_ports()
_ports_lock = threading.Lock()


def free_port():
    """No connection, other test process or later call takes it, so it is still free when a server starts again."""
    with _ports_lock:
        holder = next(filter(None, map(_bind, _ports)))
    with holder:
        return holder.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class Server:
    def __init__(self, folder, *options, tls=False, password=None, program=("redis-server",)):
        """`tls` may be another server, whose certificate it then shares."""
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self.socket, self.process = free_port(), folder / "s", None
        self._folder, self._password, self._program = folder, password, program
        self._options = [*options, *(("--requirepass", password) if password else ())]
        self._options += self._tls_options(tls) if tls else ("--port", self.port)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def _tls_options(self, other):
        self.certificate = self._folder / "cert.pem" if other is True else other.certificate
        key = self.certificate.with_name("key.pem")
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        if other is True:
            subprocess.run(
                [*request.split(), "-keyout", key, "-out", self.certificate], check=True, capture_output=True
            )
        files = ("--tls-cert-file", self.certificate, "--tls-key-file", key)
        return "--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no", *files

    def client(self):
        return redis.Redis(unix_socket_path=str(self.socket), password=self._password, retry=Retry(NoBackoff(), 0))

    def start(self):
        command = [*self._program, "--bind", "127.0.0.1", "--save", "", "--unixsocket", "s", *self._options]
        with (self._folder / "log").open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), cwd=self._folder, stdout=log)
        try:
            wait_until(self._answers)
        except BaseException:
            self.stop()
            raise

    def _answers(self):
        assert self.process.poll() is None, f"the server did not start:\n{(self._folder / 'log').read_text()}"
        with suppress(redis.ConnectionError):
            return self.client().ping()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def fill(self):
        self.client().config_set("maxmemory", 1)

    def make_room(self):
        self.client().config_set("maxmemory", 0)

    def wipe(self):
        self.client().flushall()

    def node_id(self):
        return self.client().execute_command("CLUSTER", "MYID")

    def stored_bytes(self):
        """Of every string, as the server itself has them."""
        client = self.client()
        return sum(client.strlen(key) for key in set(client.scan_iter(count=5000, _type="string")))


class Cluster:
    def __init__(self, folder, size=3, program=("redis-server",)):
        self.nodes = []
        try:
            self._start(folder, size, program)
        except BaseException:
            self.stop()
            raise

    def _start(self, folder, size, program):
        buses = [free_port() for _ in range(size)]
        # A long timeout, so that a paused node is not voted out while a test watches what it does to a store.
        options = ("--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1", "--cluster-node-timeout", 60000)
        for number, bus in enumerate(buses):
            self.nodes.append(Server(folder / str(number), *options, "--cluster-port", bus, program=program))
        self._folder, self._options = folder, options
        self.url = f"redis+cluster://127.0.0.1:{self.nodes[0].port}"
        for number, node in enumerate(self.nodes):
            command = node.client().execute_command
            command("CLUSTER", "ADDSLOTS", *range(16384 * number // size, 16384 * (number + 1) // size))
            command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for node, bus in zip(self.nodes[1:], buses[1:], strict=True):
            self.nodes[0].client().execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        wait_until(self.is_up)

    def add_replica(self, primary):
        bus = free_port()
        replica = Server(self._folder / str(len(self.nodes)), *self._options, "--cluster-port", bus)
        self.nodes.append(replica)
        primary.client().config_set("repl-diskless-sync-delay", 0)
        for node in self.nodes[:-1]:
            node.client().execute_command("CLUSTER", "MEET", "127.0.0.1", replica.port, bus)
        command = replica.client().execute_command
        wait_until(lambda: primary.node_id() in command("CLUSTER", "NODES") and self.is_up())
        command("CLUSTER", "REPLICATE", primary.node_id())
        wait_until(lambda: replica.client().info("replication").get("master_link_status") == "up")
        return replica

    def is_up(self):
        return all(b"cluster_state:ok" in node.client().execute_command("CLUSTER", "INFO") for node in self.nodes)

    def stop(self):
        for node in self.nodes:
            node.stop()

    def wipe(self):
        for node in self.nodes:
            node.wipe()

    def stored_bytes(self):
        return sum(node.stored_bytes() for node in self.nodes)


class Monitored:
    """A primary, a replica and three sentinels. Each kind has a password of its own."""

    NAME = "cache"
    SENTINEL_PASSWORD = "w4tch3r"

    def __init__(self, folder, program="redis-server", tls=False):
        self.nodes = []
        try:
            self._start(folder, program, tls)
        except BaseException:
            self.stop()
            raise

    def _start(self, folder, program, tls):
        def start(name, *options, password=PASSWORD, program=(program,)):
            if tls:
                options += ("--tls-replication", "yes", "--tls-ca-cert-file", folder / "primary" / "cert.pem")
            shared = tls and (self.nodes[0] if self.nodes else True)
            self.nodes.append(Server(folder / name, *options, tls=shared, password=password, program=program))
            return self.nodes[-1]

        options = ("--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0)
        self.primary = start("primary", *options)
        self.replica = start("replica", *options, "--replicaof", "127.0.0.1", self.primary.port)
        wait_until(lambda: self.replica.client().info("replication")["master_link_status"] == "up")
        settings = [
            f"monitor {self.NAME} 127.0.0.1 {self.primary.port} 2",
            f"auth-pass {self.NAME} {PASSWORD}",
            f"down-after-milliseconds {self.NAME} 1000",
            f"failover-timeout {self.NAME} 2000",
        ]
        self.sentinels = []
        for number in range(3):
            config = folder / f"{number}.conf"
            config.write_text("".join(f"sentinel {line}\n" for line in settings))
            sentinel = start(str(number), password=self.SENTINEL_PASSWORD, program=(program, config, "--sentinel"))
            # By default they meet after seconds, and one that was not scheduled for two then rests for thirty.
            sentinel.client().execute_command("SENTINEL", "DEBUG", "PUBLISH-PERIOD", 100, "TILT-TRIGGER", 60000)
            self.sentinels.append(sentinel)
        self.hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        wait_until(self._know_each_other)

    def _know_each_other(self):
        views = [sentinel.client().sentinel_master(self.NAME) for sentinel in self.sentinels]
        return all((view["num-other-sentinels"], view["num-slaves"]) == (2, 1) for view in views)

    def stop(self):
        for node in self.nodes:
            node.stop()


class Link:
    """A proxy to a server. All its connections share `rate` bytes a second, and new ones go to `target`."""

    def __init__(self, target, rate=None):
        self.target, self.rate = target, rate
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._wire = threading.Lock()
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self.target.port))
                except ConnectionError:
                    near.close()
                    continue
                for ends in (near, far), (far, near):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with source, suppress(OSError):
            while data := source.recv(2**18):
                if rate := self.rate:
                    with self._wire:
                        time.sleep(len(data) / rate)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
