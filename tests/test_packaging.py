import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT


def run(*command, **options):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=clean, **options)


@pytest.fixture
def source(tmp_path):
    """The checkout's present files, in a repository of their own."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests")
    folder = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "All"],
    ):
        run("git", *command, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_validates_a_kernel_from_outside_the_checkout(way, source, tmp_path):
    package = f"git+file://{source}"
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source, check=True)
        (package,) = source.glob("dist/*.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(package).namelist() if ".dist-info" not in name}
        assert tops == {"refimpl", "accel"}
    # A new environment that borrows this one's libraries, but not its editable install.
    run(sys.executable, "-m", "venv", "--without-pip", "env", check=True)
    (libraries,) = Path("env").glob("lib/*/site-packages")
    (libraries / "borrowed.pth").write_text(site.getsitepackages()[0])
    run("env/bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-I", package, check=True)
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples" / "strided_mish.py", tmp_path)
    assert str(libraries) in run("env/bin/python", "-c", "import refimpl; print(refimpl.__file__)").stdout
    done = run("env/bin/accel", "validate", "strided_mish.py:mish", "--op", "mish", "--dtype", "f32", "--quick")
    assert (done.returncode, "passes once `input` is contiguous" in done.stdout) == (1, True), done.stderr
