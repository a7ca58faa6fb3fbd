"""Docker and Podman: which engine and image to use, and how to show them a model."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import stat
import subprocess
from collections.abc import Mapping, Sequence

from finalizer.base.errors import CheckError, InputError
from finalizer.base.progress import log
from finalizer.storage.files import list_files

ENGINE_VARIABLE = "FINALIZER_CONTAINER_ENGINE"
REPOSITORY = "tensorflow/serving"

# The last patch release of each TF Serving 2.x, oldest first.
_RELEASES = ("2.15.1", "2.16.1", "2.17.1", "2.18.1", "2.19.1", "2.20.0", "2.21.0")
_OFFICIAL_ARCHITECTURE = "amd64"
_ARCHITECTURE_OF_MACHINE = {"x86_64": "amd64", "aarch64": "arm64"}


def default_image(tensorflow_version: str) -> str:
    """The release made from that TensorFlow, or else the nearest."""
    suitable = [release for release in _RELEASES if _minor(release) >= _minor(tensorflow_version)]
    return f"{REPOSITORY}:{suitable[0] if suitable else _RELEASES[-1]}"


def _minor(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def check_image_name(image: str) -> None:
    if not isinstance(image, str) or not re.fullmatch(r"\w[\w./:@-]*", image):
        raise InputError(f"{image!r} is not an image name, such as {REPOSITORY}:{_RELEASES[-1]}.")


def installed_engines() -> list[str]:
    if chosen := os.environ.get(ENGINE_VARIABLE):
        return [chosen] if shutil.which(chosen) else []
    engines = ["docker", "podman"] if _has_local_docker() else ["podman"]
    return [engine for engine in engines if shutil.which(engine)]


def _has_local_docker() -> bool:
    """The client is often installed alone, and a remote engine could not mount our files."""
    # The client resolves DOCKER_HOST, DOCKER_CONTEXT and its config, and contacts no engine.
    endpoint = _output("docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}")
    scheme, _, path = endpoint.partition("://")
    return scheme == "npipe" or (scheme == "unix" and os.path.exists(path))


def _run(engine: str, *arguments: str, timeout: float = 20) -> subprocess.CompletedProcess[str]:
    command = [engine, *arguments]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _output(engine: str, *arguments: str) -> str:
    """What an engine's command prints, or nothing if it fails."""
    result = _run(engine, *arguments)
    return "" if result.returncode else result.stdout.strip()


def _failure(engine: str, *arguments: str, timeout: float = 20) -> str | None:
    """Runs an engine's command, and returns what went wrong, if anything."""
    result = _run(engine, *arguments, timeout=timeout)
    return (result.stderr.strip()[-600:] or "no detail") if result.returncode else None


def _own_architecture() -> str:
    machine = platform.machine().lower()
    return _ARCHITECTURE_OF_MACHINE.get(machine, machine)


def _is_native(engine: str, image: str) -> bool:
    built_for = _output(engine, "image", "inspect", "--format={{.Architecture}}", image)
    return built_for == _own_architecture()


def how_to_get(image: str) -> str:
    if _own_architecture() == _OFFICIAL_ARCHITECTURE:
        return f"To check on TF Serving itself: docker pull {image}"
    return f"TF Serving's image is built for {_OFFICIAL_ARCHITECTURE} only."


def present_image(default: str) -> tuple[str, str] | None:
    """An engine, and the oldest release in it that is as new as `default` and needs no emulator."""
    oldest, found = _minor(default.rpartition(":")[2]), []
    for engine in installed_engines():
        for image in _output(engine, "image", "ls", "--format={{.Repository}}:{{.Tag}}").split():
            release = _release_in(engine, image)
            if release and release[:2] >= oldest:
                found.append((release[:2], -release[2], engine, image))
    return min(found)[2:] if found else None


def _release_in(engine: str, image: str) -> list[int] | None:
    """Which TF Serving an image holds, if it is the official one and is native here."""
    name = re.fullmatch(rf"(?:docker\.io/)?{re.escape(REPOSITORY)}:(latest|[\d.]+)", image)
    if not name or not _is_native(engine, image):
        return None
    version = name[1]
    if version == "latest":  # It may have been pulled years ago, so ask the server.
        run = ("run", "--rm", "--pull=never", "--network=none")
        version = _output(engine, *run, "--entrypoint=tensorflow_model_server", image, "--version")
    numbers = re.search(r"(\d+)\.(\d+)\.(\d+)", version)
    return [int(number) for number in numbers.groups()] if numbers else None


def engine_with(image: str) -> str | None:
    """An engine that has the image already."""
    return next(
        (e for e in installed_engines() if not _failure(e, "image", "inspect", image)), None
    )


def engine_for(image: str) -> str:
    """An engine that has the image, after a pull if need be."""
    engine = engine_with(image) or _pull(image)
    if not _is_native(engine, image):
        log.warning(
            "%s is not built for %s. An emulator without AVX cannot run TF Serving.",
            image,
            _own_architecture(),
        )
    return engine


def _pull(image: str) -> str:
    """Returns the engine that pulled it."""
    is_official = image.removeprefix("docker.io/").partition(":")[0] == REPOSITORY
    options = [f"--platform=linux/{_OFFICIAL_ARCHITECTURE}"] if is_official else []
    problems = []
    for engine in installed_engines():
        if problem := _failure(engine, "info"):
            problems.append(f"{engine} does not work: {problem}")
            continue
        log.info("Pulling %s with %s", image, engine)
        if not (problem := _failure(engine, "pull", *options, image, timeout=1800)):
            return engine
        problems.append(
            f"{engine} could not pull it: {problem}\nCheck the name, or pull it yourself. "
            "Podman may need the registry's host in front of the name."
        )
    wanted = os.environ.get(ENGINE_VARIABLE) or "Docker or Podman"
    detail = "\n".join(problems) or f"It needs {wanted}, installed and running on this machine."
    raise CheckError(f"Cannot run the image {image}. {detail}\nOr choose another --server.")


def stage_readable(model_folder: str, destination: str) -> None:
    """Makes a tree that any user in a container can read, and leaves the source as it is.

    Files are hard links where their mode allows, so that a large model is not copied.
    """
    os.makedirs(destination)
    for name in list_files(model_folder):
        source = os.path.realpath(os.path.join(model_folder, name))
        target = os.path.join(destination, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if stat.S_IMODE(os.stat(source).st_mode) & 0o444 == 0o444:
            with contextlib.suppress(OSError):
                os.link(source, target)
        if not os.path.exists(target):
            shutil.copyfile(source, target)
            os.chmod(target, 0o644)
    for folder, _, _ in os.walk(destination):
        os.chmod(folder, 0o755)


def run_command(
    engine: str,
    image: str,
    name: str,
    port: int,
    base_path: str,
    flags: Sequence[str],
    environment: Mapping[str, str],
) -> list[str]:
    """Serves `base_path` as the model `name`, in a container of that name."""
    source = base_path.replace('"', '""')  # --mount is read as a line of CSV.
    return [
        *(engine, "run", "--rm", "--pull=never", f"--name={name}"),
        "--stop-timeout=0",  # The image's first process is a shell, which ignores SIGTERM.
        "--security-opt=label=disable",  # Otherwise SELinux would hide the files.
        f"--publish=127.0.0.1:{port}:8500",
        f'--mount=type=bind,"source={source}",target=/models/{name},readonly',
        *("--env=MODEL_BASE_PATH=/models", f"--env=MODEL_NAME={name}"),
        *(f"--env={variable}={value}" for variable, value in environment.items()),
        *(image, "--rest_api_port=0", *flags),
    ]
