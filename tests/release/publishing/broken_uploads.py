"""The ways in which a copy of a model breaks off. Each takes the folder of a whole one."""

import os
import shutil

from finalizer.serving.protocol.warmup import WARMUP_FILE, write_warmup

DATA = "variables/variables.data-00000-of-00001"


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def only_a_folder(version):
    shutil.rmtree(version)
    (version / "variables").mkdir(parents=True)


def a_file(version):
    shutil.rmtree(version)
    version.touch()


def a_hole_in_the_data(version):
    with open(version / DATA, "r+b") as file:
        file.write(bytes(16))


def half_a_warmup_file(version):
    write_warmup(version, [("serving_default", {})])
    halve(version / WARMUP_FILE)


BREAKS = {
    "only a folder": only_a_folder,
    "a file": a_file,
    "no graph": lambda version: (version / "saved_model.pb").unlink(),
    "half a graph": lambda version: halve(version / "saved_model.pb"),
    "no variables": lambda version: shutil.rmtree(version / "variables"),
    "no data": lambda version: (version / DATA).unlink(),
    "half the data": lambda version: halve(version / DATA),
    "half the index": lambda version: halve(version / "variables/variables.index"),
    "zeros for data": a_hole_in_the_data,
    "half a warmup file": half_a_warmup_file,
    "another model's warmup": lambda version: write_warmup(version, [("other", {})]),
}
