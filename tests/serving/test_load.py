import collections
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import finalizer
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.manager import serving
from tests.serving.models import eventually

CLIENTS, PUBLISHES, MAX_REQUESTS_EACH = 8, 5, 20_000


def test_no_request_fails_or_gets_another_versions_answer_across_publishes(model, tmp_path):
    factors, stop = {}, threading.Event()
    seen = [collections.defaultdict(set) for _ in range(CLIENTS)]  # Factors, by version named.

    def publish(factor):
        inputs = {"x": np.float32([1, 2])}
        folder = finalizer.publish(
            model(f"times{factor}"), tmp_path, inputs=inputs, server="embedded"
        )
        factors[number := int(os.path.basename(folder))] = factor
        return number

    def ask(index):
        x = np.float32(2**index)  # Each client's own, so that swapped answers would show.
        with finalizer.Client(address, "default", retries=0) as client:
            for _ in range(MAX_REQUESTS_EACH):
                answer = client.predict({"x": x})
                seen[index][answer.version].add(float(answer["y"] / x))
                if stop.wait(0.005):
                    return

    def wait_until_all_have_seen(number):
        eventually(lambda: all(number in s for s in seen) or any(job.done() for job in jobs))

    first = publish(1)
    flags = Flags(model_base_path=str(tmp_path), port=0, file_system_poll_wait_seconds=0.02)
    with serving(flags) as address, ThreadPoolExecutor(CLIENTS) as pool:
        jobs = [pool.submit(ask, index) for index in range(CLIENTS)]
        try:
            wait_until_all_have_seen(first)
            for factor in range(2, 2 + PUBLISHES):
                wait_until_all_have_seen(publish(factor))
        finally:
            stop.set()
        for job in jobs:
            job.result()
    assert len(factors) == 1 + PUBLISHES
    assert seen == [{number: {factor} for number, factor in factors.items()}] * CLIENTS
