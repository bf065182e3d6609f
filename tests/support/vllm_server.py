"""vLLM's OpenAI server in a process group of its own, on loopback."""

import json
import os
import signal
import urllib.request
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from kvcompress.connectors.vllm import transfer_config
from support import engines, processes
from support.servers import free_port, wait_until


class Client:
    def __init__(self, port):
        self._port, self._open = port, urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def call(self, path, body=None, headers=()):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}", data, {"Content-Type": "application/json", **dict(headers)}
        )
        with self._open(request, timeout=120) as response:
            return response.read().decode()

    def complete(self, ids, salt, headers=(), **more):
        """The reply, and how many of the prompt's tokens were not computed."""
        body = {"prompt": ids.tolist(), "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        answer = json.loads(self.call("/v1/completions", body | {"cache_salt": salt} | more, headers))
        cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return answer["choices"][0]["token_ids"], cached

    def metric(self, name, prefix="vllm:kvcompress_", **labels):
        samples = (s for family in text_string_to_metric_families(self.call("/metrics")) for s in family.samples)
        found = [s.value for s in samples if s.name == prefix + name and labels.items() <= s.labels.items()]
        assert found, f"there is no series {name}"
        return sum(found)


@contextmanager
def serving(folder, url, role="kv_both", arguments=(), **settings):
    port = free_port()
    options = {"host": "127.0.0.1", "port": port, "model": folder, "dtype": "float32"} | engines.ARGUMENTS
    options |= dict(arguments)
    command = ["-m", "vllm.entrypoints.openai.api_server", "--enable-prompt-tokens-details"]
    command += [f"--{name}" + ("" if value is True else f"={value}") for name, value in options.items()]
    command += ["--kv-transfer-config", json.dumps(transfer_config(url, **settings) | {"kv_role": role})]
    with running(command, port) as client:
        yield client


@contextmanager
def running(command, port, path="/health"):
    """`command` is Python's arguments."""
    process, client = processes.start(*command, own_group=True), Client(port)

    def is_up():
        assert process.is_alive(), "the server did not start"
        with suppress(OSError):
            return client.call(path) is not None

    try:
        wait_until(is_up, 240)
        yield client
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group that was made for it above
        process.join()
