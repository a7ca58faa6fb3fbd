import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

from finalizer.runtime.session import server_environment
from finalizer.storage.files import folder_bytes

from . import branches, costs, mutations, precision, presenting, skipping
from .variants import build_variants
from .workloads import jax_models, networks, recommenders, weights_only, wide_and_deep

WORKLOADS = (
    weights_only.WORKLOADS | recommenders.WORKLOADS | wide_and_deep.WORKLOADS | networks.WORKLOADS
)
WORKLOADS |= jax_models.WORKLOADS
COSTS = costs.COSTS | precision.COSTS
PARTS = [*WORKLOADS, *COSTS, "skipping", "top-k", "branches", "rule-sizes", "mutations"]
RECOMMENDERS = ["two-tower", "id-tower", *recommenders.WORKLOADS, *wide_and_deep.WORKLOADS]

parser = argparse.ArgumentParser("scripts/benchmark", description="Prints Markdown tables.")
parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)} (default: all)")
parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
parser.add_argument("--seconds", type=float, default=3, help="scales each latency comparison")
parser.add_argument(
    "--onednn", nargs="*", choices=["on", "off"], default=["on", "off"], help="the settings to time"
)
parser.add_argument("--seed", type=int, default=0, help="picks the faults of `mutations`")
parser.add_argument("--keep", type=Path, help="keep the exports in this folder, and reuse them")
parser.add_argument("--chart", type=Path, help="draw the speed-ups into this image file")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
tf.get_logger().setLevel(logging.ERROR)


def timed(folders: list[Path], setting: str) -> dict[str, dict]:
    command = ["-m", "benchmarks.latency", arguments.server, str(arguments.seconds), *folders]
    environment = os.environ | server_environment(onednn=setting == "on")
    lines = subprocess.check_output([sys.executable, *command], env=environment).splitlines()
    return {folder.name: json.loads(line) for folder, line in zip(folders, lines, strict=True)}


def print_each_setting(title: str, module: str, *given: Path | str) -> None:
    for setting in arguments.onednn:
        print(f"{title}, with oneDNN {setting}:\n", flush=True)
        environment = os.environ | server_environment(onednn=setting == "on")
        command = [sys.executable, "-m", f"benchmarks.{module}", *given]
        subprocess.run(command, env=environment, check=True)


def print_latencies(names: list[str], root: Path) -> None:
    sizes = {}
    for name in names:
        print(f"Building {name}", file=sys.stderr)
        folders = build_variants(WORKLOADS[name], root / name).folders
        sizes[name] = {variant: folder_bytes(str(folder)) for variant, folder in folders.items()}
    results = {each: timed([root / name for name in names], each) for each in arguments.onednn}
    for setting, each in results.items():
        print(f"Milliseconds in a session, with oneDNN {setting}:\n")
        print(presenting.session_table(each))
    if first := next(iter(results.values()), None):
        print(f"Milliseconds over gRPC, on {first[names[0]]['server']}:\n")
        print(presenting.served_table(results))
        if arguments.chart:
            presenting.draw_chart(first, arguments.chart)
    print(presenting.size_table(sizes), flush=True)


print(f"TensorFlow {tf.__version__}, {os.cpu_count()} cores\n")
parts = arguments.parts or PARTS
if workloads := [part for part in parts if part in WORKLOADS]:
    with tempfile.TemporaryDirectory() as scratch:
        print_latencies(workloads, (arguments.keep or Path(scratch)).resolve())
rows = []
for part in (part for part in parts if part in COSTS):
    print(f"Measuring {part}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        rows += COSTS[part](Path(scratch))
if rows:
    print(presenting.table(["Measure", "Result"], rows))
if "skipping" in parts:
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).resolve() / "skipping"
        folders = [skipping.build(name, root / name) for name in skipping.TRAFFIC]
        given = (arguments.server, str(arguments.seconds), *folders)
        print_each_setting("Requests with padding or repeats", "skipping", *given)
if "top-k" in parts:
    given = (f"--server={arguments.server}", f"--seconds={arguments.seconds}")
    print_each_setting("The top-k index", "top_k", *given)
if "branches" in parts:
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).resolve() / "branches"
        folders = [branches.build(WORKLOADS[name], root / name) for name in RECOMMENDERS]
        print_each_setting("Milliseconds in and outside a `tf.cond`", "branches", *folders)
if "rule-sizes" in parts:
    print_each_setting("Each rule's time over its source's, less 20 µs", "rule_sizes")
if "mutations" in parts:
    print(mutations.report(arguments.server, arguments.seed))
