"""Training programs that need processes of their own: python -m tests.training.jobs JOB FOLDER.

Each is forked before TensorFlow starts its threads, so that they share the cost of the import.
"""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import tensorflow as tf

import finalizer
from tests.training import low_rank

FORK = multiprocessing.get_context("fork")
HOOK, EXPORT = "finalizer.training.v1.hooks.finalize_hook", "finalizer.training.estimator.export"

# The process dies as soon as the named function returns.
SAVE_STAGES = {
    "snapshot taken": f"{HOOK}:tf.compat.v1.train.Saver.save",
    "tensors computed": f"{HOOK}:SnapshotComputation.write",
    "files joined": f"{HOOK}:overlay",
    "read back": f"{HOOK}:read_back",
    "state file written": "os:fsync",
    "state file renamed": f"{HOOK}:checkpoint_state.make_latest",
    "retention applied": f"{HOOK}:checkpoint_state.remove_expired",
}
EXPORT_STAGES = {
    "checkpoint copied": f"{EXPORT}:private_copy",
    "graph exported": f"{EXPORT}:_export",
    "checked": "finalizer.release.export:build_and_check",
    "files flushed": "os:fsync",
    "plain export kept": "os:rename",
    "renamed": "finalizer.release.publishing.landing:add_version",
}


def run(job, folder):
    """Runs a job from a test. Returns the exit code of each of its processes, by name."""
    environment = os.environ | {"TMPDIR": str(folder), "no_proxy": "127.0.0.1"}
    with subprocess.Popen(
        [sys.executable, "-m", __name__, job, str(folder)],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            return json.loads(process.communicate(timeout=300)[0].splitlines()[-1])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def start(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


def die_after(target):
    owner, _, name = target.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, name)

    def dying(*args, **kwargs):
        original(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, dying)


def killed_saves(folder):
    class Arm(tf.compat.v1.train.SessionRunHook):
        def __init__(self, target):
            self.target = target

        def end(self, session):
            die_after(self.target)

    def train(model_dir, target):
        def setup():
            scaffold = tf.compat.v1.train.Scaffold(saver=tf.compat.v1.train.Saver(max_to_keep=1))
            return {"scaffold": scaffold, "hooks": [Arm(target), finalizer.FinalizeHook(model_dir)]}

        low_rank.train_in_session(model_dir, setup=setup)

    pkgutil.resolve_name(HOOK)
    return {name: exit_code(start(train, folder / name, at)) for name, at in SAVE_STAGES.items()}


def killed_exports(folder):
    def export(base, target):
        estimator = low_rank.estimator_of(folder / "model")
        die_after(target)
        finalizer.export_estimator(estimator, base, low_rank.receiver, server="embedded")

    pkgutil.resolve_name(EXPORT)
    return {name: exit_code(start(export, folder / name, at)) for name, at in EXPORT_STAGES.items()}


class StopWhen(tf.compat.v1.train.SessionRunHook):
    """Stops when condition(own steps, global step) holds."""

    def __init__(self, condition):
        self.condition, self.steps, self.global_step = condition, 0, 0

    def before_run(self, context):
        return tf.compat.v1.train.SessionRunArgs(tf.compat.v1.train.get_global_step())

    def after_run(self, context, values):
        self.steps, self.global_step = self.steps + 1, int(values.results)
        if self.condition(self.steps, self.global_step):
            context.request_stop()


def cluster(folder):
    """The worker trains on while the chief finalizes and exports. Both carry the hook."""
    with contextlib.ExitStack() as stack:
        addresses = {}
        for role in ("chief", "worker", "ps"):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            addresses[role] = [f"127.0.0.1:{listener.getsockname()[1]}"]
    chief_is_done = FORK.Event()

    def model(training):
        a, b = low_rank.factors(partitioner=tf.compat.v1.fixed_size_partitioner(2))
        c = finalizer.precompute("C", lambda: tf.matmul(a, b))
        finalizer.run_at_end(low_rank.owned("D").assign(c * 2))
        return c

    def noisy_batches():
        # Labels that never settle keep the weights moving, so a late read would show.
        return low_rank.batches()().map(lambda x, y: (x, y + tf.random.normal(y.shape)))

    def task(role):
        description = {"cluster": addresses, "task": {"type": role, "index": 0}}
        os.environ["TF_CONFIG"] = json.dumps(description)
        server = tf.distribute.Server(tf.train.ClusterSpec(addresses), role, 0)
        if role == "ps":
            server.join()
        while role == "worker" and not tf.train.latest_checkpoint(folder / "model"):
            time.sleep(0.05)  # A worker that finds no initialized model sleeps for 30 seconds.
        estimator = low_rank.estimator_of(
            folder / "model", low_rank.model_fn_of(model), save_checkpoints_steps=200
        )
        hook = finalizer.FinalizeHook(folder / "model")
        if role == "chief":
            stop = StopWhen(lambda own, total: total > own + 20)
        else:
            stop = StopWhen(lambda own, total: chief_is_done.is_set())
        estimator.train(noisy_batches, [stop, hook])
        result = {"checkpoint": hook.checkpoint_path, "step": stop.global_step}
        if role == "chief":
            result["version"] = finalizer.export_estimator(
                estimator, folder / "served", low_rank.receiver, server="embedded"
            )
        (folder / f"{role}.json").write_text(json.dumps(result))

    pkgutil.resolve_name(EXPORT)
    processes = {role: start(task, role) for role in addresses}
    codes = {"chief": exit_code(processes["chief"])}
    chief_is_done.set()
    codes["worker"] = exit_code(processes["worker"])
    processes["ps"].kill()
    return codes


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (killed_saves, killed_exports, cluster)}
    print(json.dumps(jobs[sys.argv[1]](Path(sys.argv[2]))))
