from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Runs = NDArray[np.int64]

FLOAT_CLASSES: int

class DamagedStream(Exception): ...

class Tables:
    def __init__(self, frequencies: NDArray[np.uint16], raw_bits: _Bytes, /) -> None: ...

def kernels() -> list[str]: ...
def encode_symbols(tables: Tables, choices: _Runs, lengths: _Runs, kernel: str, symbols: _Bytes, /) -> bytes: ...
def decode_symbols(
    tables: Tables, choices: _Runs, lengths: _Runs, kernel: str, stream: _Bytes, symbols: _Bytes
) -> None: ...
def encode_integers(
    tables: Tables, choices: _Runs, lengths: _Runs, kernel: str, values: NDArray[np.int32], /
) -> bytes: ...
def decode_integers(
    tables: Tables, choices: _Runs, lengths: _Runs, kernel: str, stream: _Bytes, values: NDArray[np.int32]
) -> None: ...
def round_predicted(
    values: NDArray[np.float32],
    steps: NDArray[np.float32],
    sources: _Runs,
    weights: NDArray[np.float32],
    symbols: NDArray[np.int32],
) -> None: ...
def split_floats(
    words: NDArray[Any], mantissa_bits: int, symbols: _Bytes, pivots: _Bytes, modes: _Bytes, counts: NDArray[np.uint32]
) -> bytes: ...
def join_floats(
    symbols: _Bytes, pivots: _Bytes, modes: _Bytes, rest: _Bytes, mantissa_bits: int, words: NDArray[Any]
) -> None: ...
