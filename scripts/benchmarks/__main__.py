import argparse
import logging
import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

from . import costs, latency, presenting
from .workloads import WORKLOADS

PARTS = [*WORKLOADS, *costs.COSTS]

parser = argparse.ArgumentParser("scripts/benchmark", description="Prints Markdown tables.")
parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)} (default: all)")
parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
parser.add_argument("--seconds", type=float, default=8, help="for each latency comparison")
parser.add_argument("--chart", type=Path, help="draw the latencies into this image file")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
tf.get_logger().setLevel(logging.ERROR)

results, rows = {}, []
for part in arguments.parts or PARTS:
    print(f"Measuring {part}", file=sys.stderr)
    if part in WORKLOADS:
        results[part] = latency.measure(part, arguments.server, arguments.seconds)
    else:
        rows += costs.measure(part)

print(f"TensorFlow {tf.__version__}, {os.cpu_count()} cores\n")
if results:
    print("In a session:\n", presenting.latency_table(results, "session"), sep="\n")
    server = next(iter(results.values()))["server"]
    print(f"Over gRPC, on {server}:\n", presenting.latency_table(results, "grpc"), sep="\n")
    print(presenting.size_table(results))
    if arguments.chart:
        presenting.draw_chart(results, arguments.chart)
if rows:
    print(presenting.table(["Measure", "Result"], rows))
