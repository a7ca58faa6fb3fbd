"""A rollback, as the clients of a running server see it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import finalizer
from tests.serving.models import eventually

CLIENTS = 3  # TF Serving refuses more than 4 concurrent requests per CPU.


def test_with_the_shipped_config_the_old_answers_return_and_no_request_fails(
    runtime, model, tmp_path
):
    base, done, answers = tmp_path / "base", threading.Event(), [[] for _ in range(CLIENTS)]
    for factor in (1, 2, 3):
        finalizer.publish(model(f"times{factor}"), base, verify=False)

    shipped = (Path(__file__).parents[3] / "serving_configs/models.config").read_text()
    config = tmp_path / "models.config"
    config.write_text(shipped.replace("/models/ranker", str(base)).replace('"ranker"', '"m"'))

    def ask(seen):
        while not done.is_set():
            seen.append(server.factor())  # A stock stub, which never retries.
            time.sleep(0.002)

    def wait_for(factor, version):
        def has_settled():
            loaded = [number for number, state in server.states().items() if state != "END"]
            return loaded == [version] and all(seen[-1:] == [factor] for seen in answers)

        eventually(lambda: has_settled() or any(client.done() for client in clients))

    with (
        runtime.start(f"--model_config_file={config}") as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = [pool.submit(ask, seen) for seen in answers]
        try:
            wait_for(3, version=3)
            for factor, version in ((2, 4), (1, 5)):
                finalizer.rollback(base)
                wait_for(factor, version)
        finally:
            done.set()
        for client in clients:
            client.result()
    for seen in answers:
        assert seen == sorted(seen, reverse=True) and set(seen) == {1, 2, 3}
