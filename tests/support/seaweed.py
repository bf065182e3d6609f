"""A real S3 server on loopback, and a proxy that counts requests to it and fails on demand."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple
from unittest import mock

import pytest

from support.servers import free_port, wait_until

BUCKET = "caches"
ACCESS_KEY, READER_KEY, SECRET = "dummy-writer", "dummy-reader", "dummy/s3cr3t"
# With keys, no client asks an instance-metadata address for some.
ENVIRONMENT = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "NO_PROXY": "127.0.0.1"}

_SERVICES = ("master", "volume", "filer", "s3")


def require_seaweed():
    if shutil.which("weed") is None:
        message = "needs SeaweedFS's weed: `micromamba install -c conda-forge seaweedfs` or `brew install seaweedfs`"
        pytest.fail(message) if os.environ.get("KVCOMPRESS_REQUIRE_SERVERS") else pytest.skip(message)


def dummy_keys():
    """A context in which no other AWS_ variable is set."""
    return mock.patch.dict(os.environ, _without_aws() | ENVIRONMENT, clear=True)


def _without_aws():
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}


def url_at(port, prefix, **options):
    options = {"endpoint": f"http://127.0.0.1:{port}", "region": "us-east-1", **options}
    return f"s3://{BUCKET}/{prefix}?{'&'.join(f'{name}={value}' for name, value in options.items())}"


class Seaweed:
    """One bucket. `prefix` is where `url` points, and `wipe` moves on to an empty one."""

    def __init__(self, folder, wait=True):
        folder.mkdir(parents=True, exist_ok=True)
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((ACCESS_KEY, ["Admin"]), (READER_KEY, ["Read", "List"]))
        ]
        # For this class's own requests: obstore would not work in any process that is forked after it.
        identities.append({"name": "anonymous", "actions": ["Admin"]})
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = {f"{service}.port{kind}": free_port() for service in _SERVICES for kind in ("", ".grpc")}
        self.port, self._ports = ports["s3.port"], ports
        # By default it listens on the machine's own address.
        command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", "-s3.config=s3.json", "-dir=.", "-volume.minFreeSpace=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=_without_aws(), stdout=log, stderr=log)
        self.wipe()
        self._is_ready = False
        if wait:
            self.wait()

    def wait(self):
        if self._is_ready:
            return
        try:
            wait_until(self._takes_writes, 90)
            wait_until(self._has_warmed_up, 90)
        except BaseException:
            self.stop()
            raise
        self._is_ready = True

    def _takes_writes(self):
        assert self.process.poll() is None, "weed did not start"
        with suppress(OSError):
            self.request("PUT", "")
            return self.request("PUT", "/ready", bytes(10_000))[0] == 200

    def _has_warmed_up(self):
        """After its first write, the master stalls all others until it is 15 seconds old."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._ports["master.port"], timeout=30)) as master:
            master.request("GET", f"/dir/assign?collection={BUCKET}")
            return master.getresponse().status == 200

    def url(self, **options):
        return url_at(self.port, self.prefix, **options)

    def request(self, method, path, body=None, headers=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, f"/{BUCKET}{path}", body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def objects(self):
        """Names after the prefix."""
        _, listing = self.request("GET", f"?list-type=2&max-keys=10000&prefix={self.prefix}/")
        return re.findall(f"<Key>{self.prefix}/(.*?[^/])</Key>", listing.decode())

    def read(self, name):
        status, body = self.request("GET", f"/{self.prefix}/{name}")
        return body if status == 200 else None

    def write(self, name, value):
        assert self.request("PUT", f"/{self.prefix}/{name}", value)[0] == 200

    def remove(self, name):
        assert self.request("DELETE", f"/{self.prefix}/{name}")[0] == 204

    def wipe(self):
        self.prefix = f"fleet/{token_hex(4)}"

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.kill()
        self.process.wait()
        for service in _SERVICES:  # it has no option to put these elsewhere
            Path(f"/tmp/seaweedfs-{service}-grpc-{self._ports[f'{service}.port.grpc']}.sock").unlink(missing_ok=True)


class Request(NamedTuple):
    method: str
    path: str


def refusal(status, code):
    """Like Amazon's, it quotes what it was sent."""

    def refuse(handler):
        body = f"<Error><Code>{code}</Code><Request>{handler.headers}</Request></Error>".encode()
        handler.answer(status, {"Content-Length": len(body)}, body)
        return True

    return refuse


def delay(seconds):
    return lambda _handler: time.sleep(seconds)


def hang_up(handler):
    handler.close_connection = True
    return True


class Proxy(ThreadingHTTPServer):
    """`fault` is called with each request's handler, and returns True if the server is not to get the request."""

    request_queue_size = 512

    def __init__(self, target, tls=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.target, self.fault = target, None
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def url(self, **options):
        return url_at(self.server_port, self.target.prefix, **options)

    def reset(self):
        self.requests, self.bytes_sent = [], 0

    def handle_error(self, *_):
        """Clients that give up close their connections."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.target.port)

    def finish(self):
        self._upstream.close()
        super().finish()

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(Request(self.command, self.path))
        fault = self.server.fault
        if not (fault and fault(self)):
            self._upstream.request(self.command, self.path, body or None, dict(self.headers))
            response = self._upstream.getresponse()
            headers, body = dict(response.getheaders()), response.read()
            if headers.pop("Transfer-Encoding", None):
                headers["Content-Length"] = len(body)
            self.answer(response.status, headers, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, body):
        with self.server.lock:
            self.server.bytes_sent += len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
