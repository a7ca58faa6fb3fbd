import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from finalizer.base.child import Child, ChildEnded


def started(name, environment=None):
    return contextlib.closing(Child(f"tests.base.children:{name}", environment))


def test_it_has_its_own_environment_and_log_and_no_main_script():
    with started("describe", os.environ | {"SETTING": "on"}) as child:
        assert child.ask("SETTING") == ("on", False)
        assert child.ask("ABSENT" * 100_000) == (None, False)
        assert (child.status, child.log()) == (None, "noise\n" * 2)
    assert not psutil.pid_exists(child.pid)


@pytest.mark.parametrize(
    "name, status, words", [("crash", -signal.SIGSEGV, ""), ("divide_by_zero", 1, "ZeroDivision")]
)
def test_a_failure_is_an_error_here(name, status, words):
    with started(name) as child:
        with pytest.raises(ChildEnded):
            child.ask(bytes(1 << 20))
        assert child.status == status and words in child.log()


def test_a_job_that_takes_too_long_is_ended():
    with started("hang") as child:
        assert child.ask("first") == "first"
        with pytest.raises(TimeoutError):
            child.ask("second", timeout=0.05)
        assert child.status == -signal.SIGKILL


PARENT = """
import signal, sys
from finalizer.base.child import Child

signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = Child("tests.base.children:hang")
print(child.ask(child.pid), flush=True)
sys.stdin.read()
"""


def test_a_child_that_hangs_ends_with_a_parent_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], cwd=Path(__file__).parents[2], **pipes
    ) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:  # In a container, nothing may reap it.
            psutil.wait_procs([child], timeout=0.05)
