"""Where failing cases are saved. A folder that is read-only or full never costs a finding."""

import contextlib
import tempfile
from pathlib import Path

from refimpl.core.files import write_atomically


class CaseStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._spare: Path | None = None
        self.created: set[Path] = set()  # the files that were not there before

    def save(self, name: str, content: bytes) -> tuple[Path, str | None]:
        """Write a file in the folder, or else in a temporary one. Returns its path, and why it is not there if so."""
        try:
            return self._write(self.folder / name, content), None
        except OSError as error:
            with contextlib.suppress(OSError):
                self._spare = self._spare or Path(tempfile.mkdtemp(prefix="accel-failures-"))
                return self._write(self._spare / name, content), None
            return self.folder / name, f"the case could not be saved in {self.folder}: {error.strerror}"

    def _write(self, path: Path, content: bytes) -> Path:
        is_new = not path.exists()
        write_atomically(path, content)
        if is_new:
            self.created.add(path)
        return path
