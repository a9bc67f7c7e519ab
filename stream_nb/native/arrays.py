"""Type aliases for NumPy arrays. This module does not import numba."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type BoolArray = NDArray[np.bool_]
type ByteArray = NDArray[np.uint8]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
type UInt64Array = NDArray[np.uint64]
type Float64Array = NDArray[np.float64]
#: Indexes into another array, of any integer width.
type IndexArray = NDArray[np.integer]
type StructArray = NDArray[np.void]
#: One row of a `StructArray`. Assigning to its fields writes to the array.
type StructRow = Any
