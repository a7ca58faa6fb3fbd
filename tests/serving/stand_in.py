"""An image with the official one's entrypoint, variables and ports, around `finalizer serve`.

It holds two scripts and some links. The engine's config mounts this machine's Python into it.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import finalizer

ENTRYPOINT = "/usr/bin/tf_serving_entrypoint.sh"
_HOST = "/host-bin"  # The host's /usr/bin, since the image has files of its own there.
_SCRIPTS = {
    # As in the official image, there is no exec: the shell stays the first process.
    ENTRYPOINT: "tensorflow_model_server --port=8500 --rest_api_port=8501 "
    '--model_name="$MODEL_NAME" --model_base_path="$MODEL_BASE_PATH/$MODEL_NAME" "$@"',
    "/usr/bin/tensorflow_model_server": f"exec {_HOST}/env PYTHONPATH={{source}} "
    '{python} -m finalizer serve --host=0.0.0.0 "$@"',
}
_SOURCE = Path(finalizer.__file__).parent


def write_engine_config(folder):
    """Returns the variables that point Podman at it."""
    # Wherever a chain of links from the environment's python leads.
    link, homes = Path(sys.executable), {sys.base_prefix, os.path.realpath(sys.base_prefix)}
    while link.is_symlink():
        link = link.parent / link.readlink()
        homes.add(os.path.normpath(link.parents[1]))
    shared = {"/usr/lib", "/usr/lib64", sys.prefix, str(_SOURCE), *homes} - {"/usr", "/"}
    volumes = [f"{path}:{path}:ro" for path in sorted(shared) if os.path.exists(path)]
    (folder / "containers.conf").write_text(
        "[containers]\n"
        'default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
        f"volumes = {json.dumps([*volumes, f'/usr/bin:{_HOST}:ro'])}\n"
        '[engine]\nruntime = "runc"\n'
    )
    # With no registry to search, a pull by short name fails without touching the network.
    (folder / "registries.conf").write_text("unqualified-search-registries = []\n")
    return {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
    }


def build_image(name, folder):
    with tarfile.open(folder / "root.tar", "w") as root:

        def add(path, content=b"", mode=0o755, **fields):
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size, entry.mode = len(content), mode
            for field, value in fields.items():
                setattr(entry, field, value)
            root.addfile(entry, io.BytesIO(content))

        add("/tmp", mode=0o1777, type=tarfile.DIRTYPE)
        add("/name", name.encode())  # So that two suites at once share no layer.
        links = {"/lib": "usr/lib", "/lib64": "usr/lib64"}
        links |= {
            f"/usr/bin/{p.name}": f"{_HOST}/{p.name}" for p in Path("/usr/bin").glob("python3*")
        }
        for path, target in links.items():
            add(path, type=tarfile.SYMTYPE, linkname=target)
        for path, script in _SCRIPTS.items():
            text = script.format(python=sys.executable, source=_SOURCE.parent)
            add(path, f"#!{_HOST}/bash\n{text}\n".encode())
    changes = [
        f'ENTRYPOINT ["{ENTRYPOINT}"]',
        *("ENV MODEL_BASE_PATH=/models", "ENV MODEL_NAME=model", "ENV PATH=/usr/bin"),
        *("EXPOSE 8500", "EXPOSE 8501"),
    ]
    # The official image runs as root, which can read anything and would hide a wrong mode.
    if all(os.stat(path).st_mode & 0o005 == 0o005 for path in (sys.prefix, _SOURCE)):
        changes += ["USER 12345", "ENV HOME=/tmp", "ENV USER=serving"]
    podman("import", *(f"--change={change}" for change in changes), folder / "root.tar", name)


def podman(*arguments):
    result = subprocess.run(["podman", *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout
