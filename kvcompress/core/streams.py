"""Work on an accelerator that must not queue behind the model's. On other devices these do nothing special."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

# Torch keeps memory for every stream that has been used, so they are used again.
_idle_streams: dict[torch.device, list[Any]] = {}


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device) if has_streams(device) else None


def mark_stream(device: torch.device) -> Any:
    """An event for the work that this thread has queued on the device so far, or None."""
    return current_stream(device).record_event() if has_streams(device) else None


@contextmanager
def side_stream(device: torch.device, after: Any) -> Iterator[None]:
    """Its work starts after the event from `mark_stream`, and has ended on leaving."""
    if not has_streams(device):
        yield
        return
    module, idle = torch.get_device_module(device), _idle_streams.setdefault(device, [])
    try:
        stream = idle.pop()
    except IndexError:
        stream = module.Stream(device)
    with module.device(device), module.stream(stream):
        stream.wait_event(after)
        try:
            yield
        finally:
            stream.synchronize()
            idle.append(stream)


def uploaded(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Through a pinned buffer, so that the host goes on while it is copied."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if has_streams(device) else tensor.to(device)


def downloaded(tensor: torch.Tensor) -> NDArray[Any]:
    if not has_streams(tensor.device):
        return tensor.cpu().numpy()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor).numpy()


def finish_stream(device: torch.device) -> None:
    """For tensors that are kept, and that other streams will read."""
    if has_streams(device):
        current_stream(device).synchronize()
