"""Triton cannot compile without a cache folder, so where its own cannot be written it gets a temporary one."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path


@functools.cache
def ensure_triton_cache() -> None:
    """For this process, and for those that it starts."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).absolute()
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"?")
    except OSError:
        with contextlib.suppress(OSError):
            os.environ["TRITON_CACHE_DIR"] = spare = tempfile.mkdtemp(prefix="accel-triton-")
            atexit.register(_remove, spare, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
