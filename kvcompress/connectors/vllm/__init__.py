"""The vLLM connector. vLLM finds it here by name; importing this package does not import vLLM."""

from typing import TYPE_CHECKING, Any

from kvcompress.connectors.vllm.settings import transfer_config

if TYPE_CHECKING:
    from kvcompress.connectors.vllm.connector import KVCompressConnector

__all__ = ["KVCompressConnector", "transfer_config"]


def __getattr__(name: str) -> Any:
    if name != "KVCompressConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvcompress.connectors.vllm.connector import KVCompressConnector

    return KVCompressConnector
