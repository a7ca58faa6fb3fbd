"""`bench` on real servers. No test asserts a speed, except that far less work is faster."""

import contextlib
import json
import shlex
import shutil
from html.parser import HTMLParser

import numpy as np
import psutil
import pytest
import tensorflow as tf

import finalizer
from finalizer.base.timing import Ratio
from finalizer.cli.commands.bench import print_bench_report
from finalizer.measure.speed import files, sweep
from finalizer.measure.speed.launching import Launcher
from finalizer.measure.speed.load import Burst
from finalizer.measure.speed.options import BenchOptions
from finalizer.measure.speed.page import page, trial_chart
from finalizer.measure.speed.profile import layer_of
from finalizer.measure.speed.report import BenchReport, Latency, ModelBench, Profile, Sweep, Trial
from finalizer.measure.speed.sweep import why_not_batched
from finalizer.measure.speed.workload import workload_for
from finalizer.serving.servers import BINARY, EmbeddedServer
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import ROWS, X, save_module, spec, weights

needs_tf_serving = pytest.mark.skipif(not shutil.which(BINARY), reason=f"no {BINARY} on PATH")
MARKUP = '</style></title><script>alert("x")</script>[red]'


@pytest.fixture
def short_sweep(tmp_path, monkeypatch):
    """Each setting starts a server, and one core has the fewest."""
    monkeypatch.setattr(sweep, "CPUS", 1)
    monkeypatch.chdir(tmp_path)


def save_slow(path):
    def serve(m, x):
        with tf.name_scope("tower"):
            heavy = m.square @ m.square @ m.square
        return {"y": x @ heavy[:4, :3]}

    return save_module(path, {"square": weights(700, 700)}, serve, X)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["embedded", pytest.param("binary", marks=needs_tf_serving)])
def test_two_models_with_load_profile_and_page(cli, exported, tmp_path, server):
    result = cli(
        *("bench", exported("product"), "--reference", save_slow(tmp_path / "slow")),
        *("--server", server, "--clients", 12, "--seconds", 0.2, "--profile", "--json"),
        *("--html", tmp_path / "new" / "page.html"),
    )
    report = json.loads(result.stdout)
    assert (report["on_tf_serving"], report["request"]) == (server == "binary", "x [1, 4]")
    assert min(report["speedup"]["value"], report["throughput_gain"]["value"]) > 1
    for side in (report["model"], report["reference"]):
        for each in (side["latency"], side["under_load"]):
            assert 0 < each["p50_ms"] <= each["p95_ms"] <= each["p99_ms"]
            assert each["failed"] == 0
        assert side["memory_bytes"] > 50e6
        assert side["ready_seconds"] > 0
    profile = report["reference"]["profile"]
    assert next(iter(profile["layers"])) == "tower"
    assert "MatMul" in next(iter(profile["ops"]))
    assert sum(profile["layers"].values()) == pytest.approx(profile["total_ms"])
    assert "tower" in Page((tmp_path / "new" / "page.html").read_text("utf-8")).texts
    left = [each.cmdline() for each in psutil.Process().children(recursive=True)]
    assert not [command for command in left if "--model_name" in " ".join(command)]


@pytest.fixture
def running(exported, tmp_path):
    """running(name) serves that small model as version 1, and returns the address."""
    with contextlib.ExitStack() as stack:

        def start(name):
            shutil.copytree(exported(name), tmp_path / "base" / "1")
            return stack.enter_context(finalizer.serve(tmp_path / "base", "m"))

        yield start


def test_load_on_a_named_server_is_bounded_in_count(running):
    address = running("counter")
    options = {"model_name": "m", "clients": 3, "seconds": 600, "max_requests": 40}
    report = finalizer.bench(None, None, ROWS, address, **options)
    with finalizer.Client(address, "m") as client:
        received = client.predict({}, "read")["twice"] / 2 - 2
    assert report.model.under_load.requests == 40
    assert 75 <= received <= 80
    assert (report.model.name, report.model.memory_bytes) == ("m, version 1", None)


def test_the_command_against_another_version(cli, running, tmp_path):
    np.savez(tmp_path / "rows.npz", **ROWS)
    start = ("bench", "--server", running("product"), "--model-name", "m", "--seconds", 0.05)
    start += ("--inputs", tmp_path / "rows.npz", "--batch-size", 5)
    lines = cli(*start, "--reference-version", 1).stdout.splitlines()
    assert lines[0].startswith("Latency against the reference: ")
    assert "1 given request: x [5, 4]" in lines[1]
    assert "NOT_FOUND" in cli(*start, "--reference-version", 2).stderr


@pytest.mark.slow
@needs_tf_serving
def test_requests_that_a_busy_server_refuses_are_counted(tmp_path):
    model = open_saved_model(save_slow(tmp_path))
    with Launcher(model, "binary", None, ()).serve(model, ["--grpc_max_threads=4"]) as served:
        options = {"model_name": served.client.model_name, "clients": 16, "seconds": 0.1}
        report = finalizer.bench(None, None, ROWS, served.client.address, **options)
    loaded = report.model.under_load
    assert min(loaded.failed, loaded.requests) > 0
    assert f"{loaded.failed} requests to the model failed. RESOURCE_EXHAUSTED" in report.notes[-1]


def test_a_rejected_request_is_named(running):
    words = [{"word": [word]} for word in ("ant", "bee", "zebra")]
    with pytest.raises(finalizer.InputError, match="rejects given request 3"):
        finalizer.bench(None, None, words, running("vocabulary"), model_name="m")


@pytest.mark.slow
@needs_tf_serving
def test_a_sweep_writes_settings_that_tf_serving_takes(cli, exported, tmp_path, short_sweep):
    start = ("bench", exported("top_k"), "--server", "binary", "--seconds", 0.1, "--clients", 4)
    report = json.loads(cli(*start, "--sweep", "--max-p99", 10_000, "--json").stdout)["sweep"]
    assert all(each["meets_limit"] for each in report["trials"])
    written = (tmp_path / "serving_settings/flags.txt").read_text().split()
    assert [flag for flag in written if "batching" not in flag] == report["best"]["flags"]
    batched = Trial(**next(each for each in report["trials"] if each["batching_config"]))
    files.write_settings(batched, "with space")
    flags = shlex.split((tmp_path / "with space/flags.txt").read_text())
    model = open_saved_model(exported("top_k"))
    launcher = Launcher(model, "binary", None, ())
    for settings in ((flags, ""), (batched.flags, batched.batching_config)):
        with launcher.serve(model, *settings) as served:
            assert served.client.predict(ROWS)["ids"].shape == (2, 3)
            with pytest.raises(finalizer.RequestError, match="larger than maximum"):
                served.client.predict({"x": weights(9, 4)})


@pytest.mark.slow
@needs_tf_serving
def test_a_limit_that_nothing_meets_writes_nothing(cli, exported, tmp_path, short_sweep):
    start = ("bench", exported("noisy"), "--server", "binary", "--seconds", 0.05)
    result = cli(*start, "--sweep", "--max-p99", 0.001, "--html", "page.html")
    assert result.exit_code == 1
    assert "No setting stayed within a p99 of 0.001 ms" in result.stderr
    assert "Batching was not tried: the output 'sample' changes" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tuned", "limit", "best"),
    [
        pytest.param((0.005, 0.005), 70, ("intra 1, inter 1", 64), id="a real gain"),
        pytest.param((0.005, 0.005), 30, ("intra 1, inter 1", 16), id="fewer clients"),
        pytest.param((0.005, 0.0099), 999, ("defaults", 64), id="a lucky trial"),
        pytest.param((0.005, 0.5), 70, ("defaults", 16), id="misses the limit the second time"),
        pytest.param((0.005, 0.005), 1, None, id="no setting"),
    ],
)
def test_how_the_sweep_chooses(exported, monkeypatch, tuned, limit, best):
    """A request takes 10 ms times the root of the clients; `tuned` in the trial and afterwards."""

    def burst(setting, clients, seconds, _):
        base = tuned[seconds < 1] if setting.setting == "intra 1, inter 1" else 0.01
        return Burst([base * clients**0.5] * clients, seconds=base * clients**0.5)

    monkeypatch.setattr(sweep.load, "burst", burst)
    monkeypatch.setattr(sweep.Sweeper, "_sending", lambda _, each: contextlib.nullcontext(each))
    monkeypatch.setattr(sweep.Sweeper, "_batch_settings", lambda *_: [])
    monkeypatch.setattr(sweep, "CPUS", 8)
    options = BenchOptions(seconds=8, sweep=True, max_p99_ms=limit)
    found = sweep.Sweeper(None, open_saved_model(exported("product")), None, options).run().best
    assert (found and (found.setting, found.result.clients)) == best


@pytest.mark.parametrize(
    ("answer", "inputs", "reason"),
    [
        (lambda x: x * 2, ROWS, ""),
        (lambda x: x - tf.reduce_mean(x, 0), ROWS, "changes when requests are batched together"),
        (lambda x: tf.reduce_sum(x, 0), ROWS, "does not have one row for each input row"),
        (lambda x: tf.reshape(x, [1, 4]), {"x": weights(1, 4)}, "two different rows"),
        (lambda x: tf.reshape(x, [2, 4]), ROWS, "refuses other batch sizes"),
        (lambda x: x, [ROWS, {"x": weights(2, 5)}], "differ in more than their first"),
    ],
)
def test_batching_is_tried_only_where_it_keeps_the_answers(tmp_path, answer, inputs, reason):
    save_module(tmp_path, {}, lambda m, x: {"y": answer(x)}, {"x": spec(None, None)})
    workload = workload_for(open_saved_model(tmp_path), inputs, BenchOptions())
    with EmbeddedServer().serve(tmp_path) as client:
        found = why_not_batched(client, workload)
    assert reason in found
    assert bool(found) == bool(reason)


@pytest.mark.parametrize(
    ("node", "layer"),
    [
        ("StatefulPartitionedCall/model/dense_2/MatMul", "model/dense_2"),
        ("bert/layer_._11/attention/query/Tensordot/MatMul", "bert/layer_._*/attention/query"),
        ("PartitionedCall/MatMul", "MatMul"),
    ],
)
def test_a_layer_is_a_name_scope(node, layer):
    assert layer_of(node) == layer


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_and_the_page_loads_nothing(capsys):
    latency = Latency(1, 9, 1, 1, 2, 3, percentiles_ms=list(range(101)))
    times = {MARKUP: 1, "other/layer": 1}
    side = ModelBench(MARKUP, 1, latency, latency, profile=Profile(2, times, times))
    trial = Trial(MARKUP, [MARKUP], MARKUP, latency, meets_limit=True)
    report = BenchReport(MARKUP, True, MARKUP, "given", MARKUP, 1, side, side, Ratio(2, 1, 3))
    report.sweep, report.notes = Sweep(5, [trial], trial, trial), [MARKUP]
    parsed = Page(page(report))
    assert "svg" in parsed.tags
    assert "script" not in parsed.tags
    assert not parsed.attributes & {"src", "href"}
    assert "".join(parsed.texts).count(MARKUP) >= 8
    print_bench_report(report)
    assert capsys.readouterr().out.count(MARKUP) >= 8


@pytest.mark.parametrize("ms", [0.0004, 0.37, 12, 98765.4])
@pytest.mark.parametrize(
    "ratio", [Ratio(1, 1, 1), Ratio(0, 0, 0), Ratio(2, 0, np.inf), Ratio(np.inf, 3, np.inf)]
)
@pytest.mark.filterwarnings("error")
def test_charts_hold_any_figures_and_each_dot_names_its_trial(ms, ratio):
    def latency(clients):
        return Latency(clients, 9, clients / ms, ms, ms, ms * clients, percentiles_ms=[ms] * 101)

    side = ModelBench("m", 1, latency(1), latency(4))
    report = BenchReport("s", True, "s", "given", "x", 1, side, side, ratio, ratio)
    trials = [Trial(name, [], "", latency(n)) for n in (1, 4) for name in ("defaults", "a", "b")]
    report.sweep = Sweep(5, [*trials, Trial("failed", [], "")], trials[1])
    assert page(report).count("<svg") == 5
    dots = trial_chart(report.sweep).findall(".//circle")
    left_to_right = [dot[0].text for dot in sorted(dots, key=lambda dot: float(dot.get("cx")))]
    assert left_to_right == [f"{each.setting}; {each.result.clients} clients" for each in trials]
    assert len({dot.get("fill") for dot in dots}) == 3


def test_only_an_earlier_page_is_replaced(running, tmp_path):
    address, options = running("product"), {"model_name": "m", "seconds": 0.01}
    for _ in range(2):
        finalizer.bench(None, None, ROWS, address, html=tmp_path / "page.html", **options)
    graph = tmp_path / "base/1/saved_model.pb"
    with pytest.raises(finalizer.InputError, match="is not a benchmark's page"):
        finalizer.bench(None, None, ROWS, address, html=graph, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--clients 0", "--clients (clients=) takes a whole number from 1 to 256"),
        ("--clients 100000", "--clients (clients=) takes a whole number from 1 to 256"),
        ("--clients 50 --max-requests 100", "(max_requests=) takes a whole number from 500"),
        ("--seconds inf", "--seconds (seconds=) takes a number above 0"),
        ("--batch-size -1", "--batch-size (batch_size=) takes"),
        ("--sweep", "needs a latency limit"),
        ("--max-p99 5", "Add --sweep"),
        ("--sweep-output out", "Add --sweep"),
        ("--sweep --max-p99 5 --server embedded", "tunes a real TF Serving"),
        ("--sweep --max-p99 5 --sweep-output .", "exists already"),
        ("--html .", "is not a benchmark's page"),
        ("--signature other", "The signatures are: serving_default"),
        ("--reference absent", "absent does not exist"),
        ("--inputs absent.npz", "absent.npz"),
        ("--model-name m", "unless the server is a HOST:PORT"),
    ],
)
def test_bad_input_starts_and_writes_nothing(
    cli, exported, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    result = cli("bench", exported("product"), "--html", "new/page.html", *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Starting" not in result.stderr
    assert not list(tmp_path.iterdir())
