"""These tests run the Triton kernels on a GPU where there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from support.devices import Device

from kvcompress.runtime import device as runtime

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


def _remembered(function, key):
    results = {}

    def call(*arguments):
        name = key(*arguments)
        if name not in results:
            results[name] = function(*arguments)
        return results[name]

    return call


def _speed_up_interpreter(patch):
    from triton.language import block_type
    from triton.runtime import interpreter

    # It patches Triton's modules again at every call inside a kernel.
    called, original = set(), interpreter.InterpretedFunction.__call__

    def call(function, *arguments, **options):
        if function in called:
            return function.rewrite()(*arguments, **options)
        called.add(function)
        return original(function, *arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)

    # It repeats all integer arithmetic in 64 bits, for a check of overflow that it then leaves out.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # It builds the same few types at every operation.
    for owner, name, key in [
        (interpreter, "_get_np_dtype", lambda dtype: dtype.name),
        (block_type, "to_ir", lambda block, _: block.name),
        (block_type, "with_element_ty", lambda block, element: (block.name, element.name)),
    ]:
        patch.setattr(owner, name, _remembered(getattr(owner, name), key))


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            _speed_up_interpreter(patch)
        yield


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch):
    monkeypatch.setattr(runtime, "_workspaces", {})
    return Device(request.param)
