"""What finalizer itself costs: time to finalize, memory, training steps, encoding, start-up."""

import contextlib
import functools
import itertools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

import finalizer
from finalizer.base.timing import interleaved, seconds_of
from finalizer.serving.protocol import codec
from finalizer.storage.checkpoints import write_checkpoint
from finalizer.storage.files import folder_bytes

from .workloads.exports import export
from .workloads.public_models import public_model
from .workloads.weights_only import Served, normal

v1 = tf.compat.v1
Rows = list[tuple[str, str]]
_LAYERS = 1420  # Each is 21 nodes of the flattened graph.


def _finalizing(source: Path, *, verify: bool = True) -> functools.partial:
    numbers = itertools.count()

    def run() -> None:
        destination = source.with_name(f"{source.name}-{next(numbers)}")
        finalizer.finalize(source, destination, server="embedded", verify=verify)
        tf.io.gfile.rmtree(str(destination))

    return functools.partial(run)


def finalize_time(scratch: Path) -> Rows:
    """The command as a user runs it, in a new process."""
    measured = {}
    for name in ("efficientnet-b0", "distilgpt2"):
        command = ["-m", "finalizer", "finalize", public_model(name), scratch / name]
        measured[name] = _seconds_and_peak([sys.executable, *command, "--server", "embedded"])
    return [
        (
            f"`finalizer finalize` with its check, {name}",
            f"{seconds:.0f} s ({seconds / measured['efficientnet-b0'][0]:.1f}x efficientnet-b0), "
            f"peak memory {own / 2**30:.2f} GiB, or {total / 2**30:.2f} GiB with its child process",
        )
        for name, (seconds, own, total) in measured.items()
    ]


def _seconds_and_peak(command: list) -> tuple[float, int, int]:
    """The sampled peak of the process alone, and of it and its children together."""
    start, own, peak = time.perf_counter(), 0, 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                infos = [each.memory_info() for each in family]
                own = max(own, infos[0].rss)
                # Shared pages, which are mostly TensorFlow's libraries, count once.
                shared = max(info.shared for info in infos)
                peak = max(peak, shared + sum(info.rss - info.shared for info in infos))
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}")
    return time.perf_counter() - start, own, peak


def _stack(layers: int, width: int) -> Served:
    def serve(m: Served, x: tf.Tensor) -> tf.Tensor:
        for index in range(layers):
            kernel = tf.math.l2_normalize(getattr(m, f"w{index}"), axis=0)
            x = tf.tanh((x @ kernel) * 1.1 + 0.01)
        return x

    return Served(serve, **{f"w{index}": normal(width, width) for index in range(layers)})


def _tables(count: int) -> Served:
    def serve(m: Served, x: tf.Tensor) -> tf.Tensor:
        rows = (tf.gather(getattr(m, f"e{i}"), x[:, i]) @ getattr(m, f"w{i}") for i in range(count))
        return tf.add_n([tf.tanh(row) for row in rows])

    tables = {f"e{index}": normal(100, 16) for index in range(count)}
    return Served(serve, **tables, **{f"w{index}": normal(16, 16) for index in range(count)})


def scaling(scratch: Path) -> Rows:
    """The rewrite alone, on models of two sizes."""
    pairs = {
        "30,000 nodes against 3,000": [
            (_stack(n, 40), normal(1, 40)) for n in (_LAYERS // 10, _LAYERS)
        ],
        "300 per-id tables against 30": [
            (_tables(n), np.zeros((1, n), "int64")) for n in (30, 300)
        ],
        "205 MB of weights against 20": [(_stack(8, n), normal(1, n)) for n in (800, 2530)],
    }
    rows = []
    for index, (what, models) in enumerate(pairs.items()):
        runs = []
        for size, (model, request) in enumerate(models):
            export(model, request, source := scratch / f"{index}-{size}")
            runs.append(_finalizing(source, verify=False))
        small, large = np.median([[seconds_of(run) for run in runs] for _ in range(3)], axis=0)
        rows.append((f"Rewrite time, {what}", f"{large / small:.1f}x ({large:.1f} s)"))
    return rows


def _peak_bytes(statement: str) -> int:
    """The most memory that a new process holds while it imports TensorFlow and runs this."""
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    code = f"import finalizer, tensorflow\n{statement}\n{report}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return 1024 * int(done.stdout.split()[-1])


def memory(scratch: Path) -> Rows:
    rows, table = [], normal(2_250_000, 256, scale=1)
    forms = {
        "before": lambda m, x: tf.gather(tf.math.l2_normalize(m.table, axis=1), x),
        "after": lambda m, x: tf.math.l2_normalize(tf.gather(m.table, x), axis=-1),
    }
    for when, serve in forms.items():
        source, destination = str(scratch / "table"), str(scratch / "finalized")
        export(Served(serve, table=table), np.zeros(1, "int32"), Path(source))
        call = f"finalizer.finalize({source!r}, {destination!r}, server='embedded')"
        peak = _peak_bytes(f"assert {call}.cached")
        rows.append(
            (
                f"Peak memory, {table.nbytes / 1e9:.1f} GB table normalised {when} the look-up",
                f"{peak / folder_bytes(source):.2f}x the weights, check and TensorFlow included",
            )
        )
        for folder in (source, destination):
            tf.io.gfile.rmtree(folder)

    tensor, model_dir = table[:100_000], scratch / "model"
    model_dir.mkdir()
    tensors = [(f"layer{index}/w", tf.float32, tensor) for index in range(20)]
    write_checkpoint(str(model_dir / "model.ckpt-0"), tensors)
    v1.train.update_checkpoint_state(str(model_dir), str(model_dir / "model.ckpt-0"))
    mapping = {str(model_dir / "model.ckpt-0"): {"layer0": "layer1"}}
    extra = _peak_bytes(f"finalizer.graft({str(model_dir)!r}, {mapping!r})") - _peak_bytes("")
    measured = f"{extra / tensor.nbytes:.1f}x the largest tensor, above TensorFlow's own"
    return [*rows, ("Peak memory, `graft` into 20 tensors of 102 MB", measured)]


def training_steps(scratch: Path) -> Rows:
    def session_with(name: str) -> functools.partial:
        with tf.Graph().as_default():
            a, b = (v1.get_variable(each, (256, 256)) for each in "AB")
            rate = v1.get_variable("rate", initializer=0.001, trainable=False)
            c = finalizer.precompute("C", lambda: a @ b) if name == "FinalizeHook" else a @ b
            loss = tf.reduce_mean(tf.square(tf.constant(normal(32, 256)) @ c))
            optimizer = v1.train.GradientDescentOptimizer(rate)
            step = optimizer.minimize(loss, v1.train.get_or_create_global_step())
            hooks = {
                "FinalizeHook": [finalizer.FinalizeHook(scratch / name)],
                "UpdateHook": [finalizer.UpdateHook("rate", lambda _: None, every_steps=10**9)],
            }
            session = v1.train.MonitoredTrainingSession(
                checkpoint_dir=str(scratch / name), hooks=hooks.get(name, [])
            )
        return functools.partial(session.run, step)

    # Two sessions of one graph differ by about as much as is measured here, so each has several.
    names = ("none", "control", "FinalizeHook", "UpdateHook")
    runs = [
        interleaved({name: session_with(name) for name in names}, 4).typical() for _ in range(9)
    ]
    labels = {"control": "no hook (the noise)", "UpdateHook": "an `UpdateHook` that is not due"}
    return [
        (
            f"A {1000 * runs[0]['none']:.1f} ms training step with {labels.get(name, f'`{name}`')}",
            f"{np.median([run[name] / run['none'] for run in runs]):.3f}x",
        )
        for name in names[1:]
    ]


def encoding(_: Path) -> Rows:
    """Requests go as raw bytes. TF Serving answers in typed fields, unless told not to."""
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"]
    rows = []
    for form, typed in (("typed fields", True), ("`tensor_content`", False)):
        ratios = {}
        for dtype in map(tf.as_dtype, names + integers):
            numbers = np.random.default_rng(0).integers(-30_000, 30_000, 4_000_000 // dtype.size)
            array = numbers.astype(dtype.as_numpy_dtype)
            answer = codec.encode(array, typed=typed)
            calls = {
                "ours": lambda a=array, b=answer: (codec.encode(a), codec.decode(b)),
                "stock": lambda a=array, b=answer: (tf.make_tensor_proto(a), tf.make_ndarray(b)),
            }
            times = interleaved(calls, 0.7, warm=False).typical()
            ratios[dtype.name] = times["ours"] / times["stock"]
        worst, best = max(ratios, key=ratios.get), min(ratios, key=ratios.get)
        rows.append(
            (
                f"`Client` codec, 4 MB each way, answer in {form}, against `make_tensor_proto` "
                "with `make_ndarray`",
                f"{ratios[best]:.2g}x ({best}) to {ratios[worst]:.2f}x ({worst}) the time",
            )
        )
    return rows


def start_up(scratch: Path) -> Rows:
    export(_stack(4, 800), normal(1, 800), model := scratch / "model")
    labels = {"model_config": scratch / "models.config", "label": "canary", "wait": 0}
    for _ in range(5):
        finalizer.publish(model, scratch / "base", verify=False, **labels)
    program = str(Path(sys.executable).with_name("finalizer"))
    commands = {
        "help": [program, "--help"],
        "versions": [program, "versions", str(scratch / "base")],
        "import": [sys.executable, "-c", "import tensorflow"],
    }
    run = functools.partial(subprocess.run, check=True, capture_output=True)
    calls = {name: functools.partial(run, command) for name, command in commands.items()}
    times = interleaved(calls, 20).typical()
    return [
        ("`finalizer --help`", f"{times['help']:.2f} s"),
        (
            f"`finalizer versions`, 5 versions of {folder_bytes(str(model)) / 1e6:.0f} MB, against "
            '`python -c "import tensorflow"`',
            f"{times['versions'] / times['import']:.2f}x ({times['versions']:.2f} s)",
        ),
    ]


_PARTS = (finalize_time, scaling, memory, training_steps, encoding, start_up)
COSTS = {part.__name__.replace("_", "-"): part for part in _PARTS}
