"""Working arrays that outlast one block."""

import math
import threading
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array

_LINE = 64  # bytes in a line of the cache


class Scratch(threading.local):
    """Each thread's working arrays, by name. For new ones, the system would have to clear pages for every block."""

    def array(self, name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
        """It holds whatever was there before, and lasts until this thread asks for that name again."""
        size, rooms = math.prod(shape) * np.dtype(dtype).itemsize, vars(self)
        if name not in rooms or rooms[name].size < size:
            room = np.empty(size + _LINE, np.uint8)
            rooms[name] = room[-room.ctypes.data % _LINE :]
        return np.ndarray(shape, dtype, rooms[name])
