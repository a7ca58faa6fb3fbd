"""The package as a user gets it: from a wheel or a git URL, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.conftest import HAS_ESTIMATOR

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]

installs = pytest.mark.skipif(
    not HAS_ESTIMATOR, reason="it makes its own environment, so only the 2.15 line runs it"
)


def run(*command, cwd):
    inherited = ("PYTHONPATH", "VIRTUAL_ENV", "TF_CPP_MIN_LOG_LEVEL")
    environment = {key: value for key, value in os.environ.items() if key not in inherited}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def uv():
    found = shutil.which(os.environ.get("FINALIZER_UV") or "uv")
    if not found:
        pytest.skip("uv is neither at $FINALIZER_UV nor on PATH")
    return os.path.abspath(found)


@pytest.fixture(scope="module")
def wheel(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def install(uv, tmp_path_factory):
    """install(url) returns the scripts folder. One environment, so TensorFlow compiles once."""
    folder = tmp_path_factory.mktemp("environment")
    run(uv, "venv", "--python", sys.executable, folder, cwd=folder)
    python, pins = folder / "bin" / "python", ROOT / "scripts" / "constraints" / "estimator.txt"

    def from_url(url):
        run(uv, "pip", "uninstall", "--python", python, "tf-finalizer", cwd=folder)
        requirement = f"tf-finalizer[estimator] @ {url}"
        run(uv, "pip", "install", "--python", python, "-c", pins.as_uri(), requirement, cwd=folder)
        where = run(python, "-c", "import finalizer; print(finalizer.__file__)", cwd=folder)
        assert Path(where.stdout.strip()).resolve().is_relative_to(folder.resolve())
        return python.parent

    return from_url


@installs
def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("finalizer/**/*.py")}
    assert names == modules | {"finalizer/py.typed", "finalizer/__init__.pyi"}


@installs
def test_the_demo_runs_from_a_wheel_without_noise(install, wheel, tmp_path):
    done = run(install(wheel.as_uri()) / "finalizer", "demo", cwd=tmp_path)
    assert "Estimator" in done.stdout
    assert "scores: ok" in done.stdout
    assert done.stderr.splitlines() == ["Training and exporting", "Serving and timing both exports"]
    assert not os.listdir(tmp_path)


@installs
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is not a git repository")
def test_the_demo_runs_from_a_git_url(install, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
    scripts = install(f"git+{ROOT.as_uri()}@{commit}")
    report = json.loads(run(scripts / "finalizer", "demo", "--json", cwd=tmp_path).stdout)
    assert report["tensorflow"].startswith("2.15.")
    assert report["check"]["verdict"] == "matches"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import finalizer"],
        ["-m", "finalizer", "--help"],
        ["-m", "finalizer", "demo", "--help"],
    ],
    ids=" ".join,
)
def test_tensorflow_is_not_imported_until_it_is_needed(arguments):
    lines = run(sys.executable, "-X", "importtime", *arguments, cwd=ROOT).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "finalizer" in imported
    assert not imported & {"tensorflow", "keras"}
