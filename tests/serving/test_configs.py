"""The files in serving_configs/, and the workflow."""

import contextlib
import http.client
import re
import runpy
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    wrappers_pb2,
)
from tensorflow_serving.config import model_server_config_pb2

from finalizer import Client
from finalizer.serving.embedded.flags import Flags, parse_flags
from finalizer.serving.embedded.manager import serving
from finalizer.serving.launch.containers import default_image
from finalizer.serving.launch.process import ServerProcess, free_port
from tests.serving.behaviour.harness import OFFICIAL_IMAGE, official_engine
from tests.serving.models import X, eventually, place

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "serving_configs"

# tensorflow-serving-api ships neither message, so these are the fields that the files use.
UNSHIPPED = """
name: "unshipped.proto" syntax: "proto3" dependency: "google/protobuf/wrappers.proto"
message_type { name: "Batching"
  field { name: "max_batch_size" number: 1 type_name: ".google.protobuf.Int64Value" }
  field { name: "batch_timeout_micros" number: 2 type_name: ".google.protobuf.Int64Value" }
  field { name: "max_enqueued_batches" number: 3 type_name: ".google.protobuf.Int64Value" }
  field { name: "num_batch_threads" number: 4 type_name: ".google.protobuf.Int64Value" }
  field { name: "allowed_batch_sizes" number: 6 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type { name: "Prometheus"
  field { name: "enable" number: 1 type: TYPE_BOOL }
  field { name: "path" number: 2 type: TYPE_STRING } }
message_type { name: "Monitoring"
  field { name: "prometheus_config" number: 1 type_name: ".Prometheus" } }
"""


def parsed(name):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(text_format.Parse(UNSHIPPED, descriptor_pb2.FileDescriptorProto()))
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName(name.title()))()
    return text_format.Parse((CONFIGS / f"{name}.config").read_text(), message)


@pytest.mark.parametrize(
    "name, factors",
    [("models.config", {None: 3}), ("models_with_labels.config", {"stable": 1, "canary": 2})],
)
def test_model_configs_parse_and_serve(model, tmp_path, name, factors):
    config = model_server_config_pb2.ModelServerConfig()
    text_format.Parse((CONFIGS / name).read_text(), config)
    config.model_config_list.config[0].base_path = str(tmp_path)
    (tmp_path / name).write_text(str(config))
    for number in (1, 2, 3):
        place(model(f"times{number}"), tmp_path / str(number))
    flags = Flags(
        port=0,
        model_config_file=str(tmp_path / name),
        allow_version_labels_for_unavailable_models=True,
    )
    with serving(flags) as address:
        for label, factor in factors.items():
            with Client(address, "ranker", label=label) as client:
                assert client.predict({"x": np.float32(1)})["y"] == factor
                assert len(client.status()) == len(factors)


def test_the_batch_sizes_rise_to_the_maximum():
    sizes = list((batching := parsed("batching")).allowed_batch_sizes)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == batching.max_batch_size.value


def config_files(flags):
    return set(re.findall(r"_file=/config/(\S+)", " ".join(flags)))


def test_compose_is_private_read_only_and_complete():
    service = yaml.safe_load((CONFIGS / "compose.yaml").read_text())["services"]["serving"]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert {v["target"]: v["read_only"] for v in service["volumes"]} == {
        "/models": True,
        "/config": True,
    }
    assert {(CONFIGS / name).exists() for name in config_files(service["command"])} == {True}
    assert re.sub(r"\$\{\w+:-(.*)\}", r"\1", service["image"]) == default_image("99.0")


def test_the_kubernetes_objects_fit_together():
    text = (CONFIGS / "kubernetes.yaml").read_text()
    deployment, service = (document["spec"] for document in yaml.safe_load_all(text))
    pod = deployment["template"]
    (container,) = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert deployment["selector"]["matchLabels"] == service["selector"] == pod["metadata"]["labels"]
    assert {port["targetPort"] for port in service["ports"]} == set(ports)
    assert {f"--port={ports['grpc']}", f"--rest_api_port={ports['http']}"} < set(container["args"])
    assert container["readinessProbe"]["httpGet"] == {
        "path": "/v1/models/ranker/metadata",
        "port": "http",
    }
    assert container["image"] == default_image("99.0")
    assert config_files(container["args"]) == set(re.findall(r"file=serving_configs/(\S+)", text))
    prometheus = parsed("monitoring").prometheus_config
    assert prometheus.enable
    assert pod["metadata"]["annotations"]["prometheus.io/path"] == prometheus.path


def deployed_flags():
    """Those of the Compose file, and those of the Kubernetes Deployment."""
    compose = yaml.safe_load((CONFIGS / "compose.yaml").read_text())["services"]["serving"]
    deployment = next(yaml.safe_load_all((CONFIGS / "kubernetes.yaml").read_text()))
    pod = deployment["spec"]["template"]["spec"]
    assert compose["init"] and pod["shareProcessNamespace"], "process 1 ignores SIGTERM"
    return compose["command"], pod["containers"][0]["args"]


def test_both_deployments_raise_the_same_limits():
    compose, kubernetes = deployed_flags()
    assert compose == [flag for flag in kubernetes if "port=" not in flag]
    flags = parse_flags([flag for flag in compose if "monitoring" not in flag])
    assert flags.grpc_max_threads >= parsed("batching").max_batch_size.value
    assert flags.grpc_max_threads >= 4 * 512, "it would lower the default of a large machine"
    assert flags.max_num_load_retries * flags.load_retry_interval_micros == 30 * 60e6


@pytest.mark.slow
def test_the_official_image_runs_with_these_files_and_stops_on_sigterm(model, tmp_path):
    if not (engine := official_engine()):
        pytest.skip(f"no container engine has the image {OFFICIAL_IMAGE}")
    place(model("module"), tmp_path / "ranker" / "1")
    name, port, rest_port = f"test-{uuid.uuid4().hex}", free_port(), free_port()
    start = [
        *(engine, "run", "--rm", "--init", f"--name={name}"),
        *(f"--publish=127.0.0.1:{port}:8500", f"--publish=127.0.0.1:{rest_port}:8501"),
        *(f"--volume={tmp_path}:/models:ro", f"--volume={CONFIGS}:/config:ro", OFFICIAL_IMAGE),
        *deployed_flags()[0],
        *("--enable_batching=true", "--batching_parameters_file=/config/batching.config"),
    ]
    with (
        ServerProcess(start, tempfile.mkdtemp(), [engine, "rm", "--force", name]) as process,
        Client(f"127.0.0.1:{port}", "ranker", retries=0) as client,
        ThreadPoolExecutor(32) as callers,
    ):
        process.wait_for(client, "The image")
        expected = client.predict({"x": X})["y"]
        for answer in callers.map(lambda _: client.predict({"x": X}), range(320)):
            np.testing.assert_allclose(answer["y"], expected, rtol=1e-5)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", rest_port)) as rest:
            for path in ("/v1/models/ranker/metadata", parsed("monitoring").prometheus_config.path):
                rest.request("GET", path)
                assert b"ranker" in rest.getresponse().read()
        subprocess.run([engine, "kill", "--signal=TERM", name], check=True)
        eventually(process.has_ended, seconds=30)


def workflow_job(name):
    job = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text())["jobs"][name]
    return job, [line for step in job["steps"] for line in step.get("run", "").splitlines()]


def test_the_workflow_pulls_the_official_image_before_the_tests():
    job, commands = workflow_job("official-image")
    assert commands.index('docker pull "$OFFICIAL_IMAGE"') < commands.index("scripts/test")
    assert job["env"]["OFFICIAL_IMAGE"].startswith("tensorflow/serving:")


def test_the_smoke_script_of_the_workflow_runs(capsys):
    assert 'python scripts/smoke.py "$RELEASE"' in workflow_job("smoke")[1]
    main = runpy.run_path(str(ROOT / "scripts" / "smoke.py"))["main"]
    main()
    assert capsys.readouterr().out.count(": ok on") == 3
    with pytest.raises(SystemExit, match=r"not 2\.1\.$"):
        main("2.1")
