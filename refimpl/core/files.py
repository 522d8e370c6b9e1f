"""Writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from refimpl.core.errors import InvalidInput


def write_atomically(path: Path, content: bytes) -> None:
    if _is_stream(path):
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path, purpose: str) -> None:
    """Raise now if writing `path` later would fail."""
    with writing(path, purpose):
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        if not _is_stream(path):
            folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def writing(path: Path, purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot write {purpose} to {path}: {error.strerror}.") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, must not be replaced by a file."""
    return path.is_fifo() or path.is_char_device()
