"""The inner loops: `cpu` over the native module, and `triton` for GPUs."""

from importlib.util import find_spec

if find_spec(f"{__name__}._native") is None:
    raise ImportError(
        "this copy of kvcompress has no compiled kernels. In a clone, Python finds the sources before an installed "
        "copy: work in another folder, or install with `pip install -e .`"
    )
