"""A canary is published, promoted and rolled back under load, and no request fails."""

import contextlib
import itertools
import threading
from collections import defaultdict

import numpy as np
import pytest

from finalizer import CheckError, Client, InputError, promote, publish, rollback
from finalizer.serving.launch.process import free_port
from tests.serving.behaviour.harness import config_text, entry
from tests.serving.models import eventually, times

LABELS = ("stable", "canary", None)


@contextlib.contextmanager
def under_load(addresses):
    """Yields what each address has answered under each label, in order: factors, or errors."""
    answers, stop = defaultdict(list), threading.Event()

    def send(address, label):
        with Client(address, "m", label=label, retries=0) as client:
            while not stop.wait(0.002):
                try:
                    answer = float(client.predict({"x": np.ones(1, np.float32)})["y"][0])
                except Exception as error:
                    answer = error
                answers[address, label].append(answer)

    senders = list(itertools.product(addresses, LABELS))
    threads = [threading.Thread(target=send, args=each) for each in senders]

    def reach(*factors):
        wanted = dict(zip(LABELS, factors, strict=True))
        eventually(lambda: all(answers[each][-1:] == [wanted[each[1]]] for each in senders), 30)

    for thread in threads:
        thread.start()
    try:
        yield answers, reach
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def polling(runtime, config):
    seconds = f"--model_config_file_poll_wait_seconds={runtime.poll_seconds}"
    return f"--model_config_file={config}", seconds


def test_no_request_fails(runtime, model, tmp_path):
    base, options = tmp_path / "m", {"model_config": tmp_path / "models.config"}

    def release(factor):
        publish(model(f"times{factor}"), base, verify=False, label="canary", keep=1, **options)

    release(1)
    flags = (
        "--allow_version_labels_for_unavailable_models",
        f"--rest_api_port={(port := free_port())}",
    )
    with runtime.start(*polling(runtime, options["model_config"]), *flags) as server:
        addresses = options["wait_for"] = [f"http://127.0.0.1:{port}", server.address]
        with Client(addresses[0], "m") as client:
            client.wait_until_ready()
        with under_load(addresses) as (answers, reach):
            reach(1, 1, 1)
            release(2)
            reach(1, 2, 2)
            promote(base, **options)
            reach(2, 2, 2)
            release(3)
            reach(2, 3, 3)
            rollback(base, **options)
            reach(2, 2, 2)
            rollback(base, **options)
            reach(1, 1, 1)
            rollback(base, 3, **options)  # The server has unloaded it, and must load it again.
            reach(3, 3, 3)
    assert len(answers) == 2 * len(LABELS)
    for (_, label), seen in answers.items():
        changes = [answer for answer, _ in itertools.groupby(seen)]
        assert changes == ([1, 2, 1, 3] if label == "stable" else [1, 2, 3, 2, 1, 3])


def test_a_server_that_followed_the_newest_version_keeps_it_as_stable(runtime, model, tmp_path):
    """It has no --allow_version_labels_for_unavailable_models, so it takes no other order."""
    base, config = tmp_path / "m", tmp_path / "models.config"
    publish(model("times1"), base, verify=False)
    config.write_text(config_text(entry("m", base)))
    with runtime.start(*polling(runtime, config)) as server:
        options = {"model_config": config, "label": "canary", "wait_for": server.address}
        publish(model("times2"), base, verify=False, **options)
        assert (server.factor(label="stable"), server.factor(label="canary")) == (1, 2)


def test_a_version_that_does_not_load_gets_no_label(runtime, model, tmp_path):
    base, config = tmp_path / "m", tmp_path / "models.config"
    options = {"model_config": config, "label": "canary", "verify": False}
    publish(model("times1"), base, **options)
    before = config.read_text()
    other_tag = times(tmp_path / "other", tags=["other"])
    flag = "--allow_version_labels_for_unavailable_models"
    with runtime.start(*polling(runtime, config), flag) as server:
        with pytest.raises(CheckError, match=r"2 is published.*did not load version 2"):
            publish(other_tag, base, tags="other", wait_for=server.address, **options)
        assert (config.read_text(), server.factor(label="canary")) == (before, 1)
        publish(model("times3"), base, wait_for=server.address, **options)
        assert server.factor(label="canary") == 3
    with pytest.raises(InputError, match=r"Nothing was changed.*UNAVAILABLE"):
        promote(base, config, wait_for=server.address)
