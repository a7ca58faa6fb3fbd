import json
import os
import uuid

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import (
    CheckError,
    FinalizeExporter,
    FinalizeHook,
    InputError,
    MismatchError,
    precompute,
    run_at_end,
    use_cache,
)
from finalizer.base.progress import log
from finalizer.storage import checkpoint_copies
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import example
from tests.training.low_rank import (
    X,
    answer,
    assert_close,
    assert_serves,
    assigned,
    averaged_model_fn,
    batches,
    estimator_of,
    executed,
    exported_variables,
    factors,
    model_fn_of,
    owned,
    precomputed,
    receiver,
    stored,
    undeclared,
    v1,
)

pytestmark = pytest.mark.estimator

MODELS = {"precompute": lambda training, **kind: precomputed(**kind), "run_at_end": assigned}


def export(estimator, base=None, receiver_fn=receiver, **options):
    base = base or os.path.join(estimator.model_dir, "served")
    return finalizer.export_estimator(estimator, base, receiver_fn, server="embedded", **options)


def exporter(**options):
    return finalizer.FinalizeExporter("served", receiver, **{"server": "embedded", **options})


def versions(base):
    return sorted(base.glob("[!.]*"), key=lambda path: int(path.name))


def matmuls(version):
    return sum("MatMul" in op for op in executed(version))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Twelve steps, before anything was declared. Do not write in its folder."""
    folder = tmp_path_factory.mktemp("trained")
    estimator_of(folder, model_fn_of(lambda _: undeclared())).train(batches(12))
    return folder


@pytest.mark.parametrize("wrap", [use_cache, lambda model_fn: model_fn], ids=["cached", "plain"])
@pytest.mark.parametrize("model", MODELS)
def test_a_checkpoint_older_than_the_declaration_is_recomputed(trained, tmp_path, model, wrap):
    version = export(estimator_of(trained, wrap(model_fn_of(MODELS[model]))), tmp_path)
    assert_serves(version, trained)
    (listed,) = finalizer.versions(tmp_path).versions
    assert (listed.source, listed.step) == ("model.ckpt-12", 12)
    assert set(exported_variables(version)) == {"C"}
    assert matmuls(version) == 1


def test_the_stock_export_does_run_the_product(trained, tmp_path):
    assert matmuls(estimator_of(trained).export_saved_model(str(tmp_path), receiver)) == 2


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize(
    "partitioner", [None, v1.fixed_size_partitioner(2)], ids=["whole", "parts"]
)
@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_variable(trained, tmp_path, model, partitioner, use_resource):
    kind = {"partitioner": partitioner, "use_resource": use_resource}
    model_fn = model_fn_of(lambda training: MODELS[model](training, **kind))
    version = export(estimator_of(trained, model_fn), tmp_path)
    assert_serves(version, trained)
    assert matmuls(version) == 1


def test_a_model_with_no_declaration_gains_too(trained, tmp_path):
    version = export(estimator_of(trained, model_fn_of(lambda _: undeclared())), tmp_path)
    assert_close(answer(version), X @ stored(trained)["A"] @ stored(trained)["B"])
    assert not {"A", "B"} & {
        node.name for node in open_saved_model(version).meta_graph.graph_def.node
    }
    assert matmuls(version) == 1


@pytest.mark.parametrize("model", MODELS)
def test_after_a_crash_an_earlier_cache_is_not_trusted(tmp_path, model):
    class Crash(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            if step == 8:
                raise KeyboardInterrupt

    estimator = estimator_of(tmp_path, model_fn_of(MODELS[model]))
    estimator.train(batches(3), [FinalizeHook(tmp_path)])
    with pytest.raises(KeyboardInterrupt):
        estimator.train(batches(), [FinalizeHook(tmp_path)], saving_listeners=[Crash()])
    assert_serves(export(estimator), tmp_path / "model.ckpt-8")


def test_a_job_that_had_reached_max_steps_can_be_exported(trained, tmp_path):
    hook = FinalizeHook(trained)
    estimator = estimator_of(trained).train(batches(), [hook], max_steps=12)
    assert hook.checkpoint_path is None
    assert_serves(export(estimator, tmp_path), trained)
    older = trained / "model.ckpt-5"
    assert_serves(export(estimator, tmp_path, checkpoint_path=older), older)


@pytest.mark.parametrize("model", MODELS)
def test_moving_averages_are_what_is_served(tmp_path, model):
    estimator = estimator_of(tmp_path, averaged_model_fn(MODELS[model]))
    values = stored(estimator.train(batches(7), [FinalizeHook(tmp_path)]).model_dir)
    expected = values["A/average"] @ values["B/average"]
    assert np.abs(expected - values["C"]).max() > 0.01
    version = export(estimator)
    assert_close(exported_variables(version)["C"], expected)
    assert_close(answer(version), X @ expected)


@pytest.mark.parametrize("saver", ["object-based", "without C"])
@pytest.mark.parametrize("model", MODELS)
def test_the_models_own_saver_restores_the_weights(tmp_path, model, saver):
    def extras(mode):
        named = {v.op.name: v for v in v1.global_variables() if "/" not in v.op.name}
        if saver == "object-based":
            return {"scaffold": v1.train.Scaffold(saver=tf.train.Checkpoint(**named))}
        named.pop("C", None)
        return {"scaffold": v1.train.Scaffold(saver=v1.train.Saver(named))}

    estimator = estimator_of(tmp_path, model_fn_of(MODELS[model], extras))
    version = export(estimator.train(batches(3), [FinalizeHook(tmp_path)]))
    values = {key.partition("/")[0]: value for key, value in stored(tmp_path).items()}
    assert_close(exported_variables(version)["C"], values["A"] @ values["B"])


def test_chains_tables_and_any_dtype_stay_variables_under_their_names(trained, tmp_path):
    (tmp_path / "words").write_text("ant\nbee\ncat\ndog\n")

    def model_fn(features, mode):
        c = precomputed()
        index = tf.lookup.TextFileIndex
        words = tf.lookup.TextFileInitializer(
            str(tmp_path / "words"), tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE
        )
        table = v1.lookup.StaticHashTable(words, "?")
        names = precompute("best words", lambda: table.lookup(tf.argmax(c, 1)))
        positive = precompute("positive", lambda: tf.boolean_mask(c, c > 0))
        row = tf.argmax(features["x"], 1)
        outputs = {"y": tf.gather(names, row), "word": table.lookup(row)}
        return tf.estimator.EstimatorSpec(mode, outputs | {"z": features["x"][:, :1] * positive})

    version = export(estimator_of(trained, model_fn), tmp_path / "served")
    (tmp_path / "words").unlink()
    c = stored(trained)["A"] @ stored(trained)["B"]
    names = np.array([b"ant", b"bee", b"cat", b"dog"])[c.argmax(1)]
    assert list(exported_variables(version)["best words"]) == list(names)
    assert_close(exported_variables(version)["positive"], c[c > 0])
    assert list(answer(version)) == list(names[X.argmax(1)])


READS = {
    "read": lambda c: tf.convert_to_tensor(c),
    "gather": lambda c: tf.gather(c, [0, 1, 2, 3]),
    "function": lambda c: tf.function(lambda: c * 1)(),
}


@pytest.mark.parametrize(
    ("read", "use_resource"), [*((read, True) for read in READS), ("gather", False)]
)
def test_a_stale_variable_fails_the_check(trained, tmp_path, monkeypatch, read, use_resource):
    def model(training):
        c = owned(use_resource=use_resource)
        run_at_end(c.assign(undeclared()))
        return READS[read](c)

    estimator = estimator_of(trained, model_fn_of(model))
    assert_serves(export(estimator, tmp_path / "good"), trained)

    # Both exports now store zeros, so only a reference that ignores the variable can notice.
    monkeypatch.setattr(
        "finalizer.training.v1.declare.declared.Declarations.refresh_steps",
        lambda self: [each.variable.initializer for each in self.entries],
    )
    with pytest.raises(MismatchError):
        export(estimator, tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


def test_a_partitioned_target_behind_an_embedding_lookup(trained, tmp_path):
    def model(training):
        c = owned(partitioner=v1.fixed_size_partitioner(2))
        run_at_end(c.assign(undeclared()))
        return v1.nn.embedding_lookup(c, [0, 1, 2, 3], partition_strategy="div")

    assert_serves(export(estimator_of(trained, model_fn_of(model)), tmp_path), trained)


def test_a_wrong_cache_is_never_published(trained, tmp_path):
    scales = iter([1.01, 1.0])
    model_fn = model_fn_of(lambda _: precompute("C", lambda: undeclared() * next(scales)))
    with pytest.raises(MismatchError):
        export(estimator_of(trained, model_fn), tmp_path)
    assert not list(tmp_path.iterdir())


def test_run_at_end_in_training_alone_is_refused(tmp_path):
    def model(training):
        return assigned() if training else tf.convert_to_tensor(owned())

    estimator = estimator_of(tmp_path, model_fn_of(model))
    with pytest.raises(InputError, match="in every mode"):
        export(estimator.train(batches(1), [FinalizeHook(tmp_path)]))


def test_the_checkpoint_may_be_replaced_or_deleted_during_the_export(tmp_path):
    estimator = estimator_of(tmp_path / "model").train(batches(3))
    expected = stored(tmp_path / "model")

    def destructive_receiver():
        for path in tmp_path.glob("model/model.ckpt-3.*"):
            path.write_bytes(b"overwritten")
            path.unlink()
        return receiver()

    version = export(estimator, tmp_path / "served", destructive_receiver)
    assert_close(answer(version), X @ expected["A"] @ expected["B"])


def test_a_torn_copy_is_made_again(trained, tmp_path, monkeypatch):
    def files(prefix, listing=checkpoint_copies.checkpoint_files):
        monkeypatch.undo()
        return [*listing(str(trained / "model.ckpt-12"))[1:]]

    monkeypatch.setattr(checkpoint_copies, "checkpoint_files", files)
    assert_serves(export(estimator_of(trained), tmp_path), trained)


@pytest.mark.parametrize("kind", ["DNNClassifier", "LinearRegressor", "keras"])
def test_canned_estimators_need_no_declaration_and_no_inputs(tmp_path, kind):
    columns = [tf.feature_column.numeric_column("x", (4,))]
    if kind == "DNNClassifier":
        estimator = tf.estimator.DNNClassifier([8], columns, str(tmp_path), batch_norm=True)
    elif kind == "LinearRegressor":
        estimator = tf.estimator.LinearRegressor(columns, str(tmp_path))
    else:
        layers = tf.keras.layers
        model = tf.keras.Sequential([layers.Input(4, name="x"), layers.Dense(1)])
        model.compile(tf.keras.optimizers.legacy.SGD(), "mse")
        estimator = tf.keras.estimator.model_to_estimator(model, model_dir=str(tmp_path))
    labels = (X[:, :1] > 0).astype("float32")
    for _ in range(2):
        estimator.train(
            lambda: tf.data.Dataset.from_tensors(({"x": X}, labels)), [FinalizeHook(tmp_path)]
        )
    assert estimator.latest_checkpoint().endswith(".ckpt-2")

    parse = tf.estimator.export.build_parsing_serving_input_receiver_fn(
        tf.feature_column.make_parse_example_spec(columns)
    )
    folders = export(estimator, None, parse), estimator.export_saved_model(str(tmp_path), parse)
    with open_saved_model(folders[0]).load() as ours, open_saved_model(folders[1]).load() as stock:
        assert list(ours.signatures) == list(stock.signatures)
        (key,) = stock.signatures["serving_default"].inputs
        request = "serving_default", {key: np.array([example(x=row) for row in X], object)}
        for name, expected in stock.run(*request).items():
            if expected.dtype != object:
                assert_close(ours.run(*request)[name], expected)
        if kind == "DNNClassifier":
            assert "Rsqrt" in [op for _, op, _ in stock.profile(*request)]
            assert "Rsqrt" not in [op for _, op, _ in ours.profile(*request)]


def test_remote_model_and_export_folders():
    root = f"ram://{uuid.uuid4().hex}"
    estimator = estimator_of(f"{root}/model").train(batches(3), [FinalizeHook(f"{root}/model")])
    best = exporter(compare_fn=lambda best, current: current["loss"] < best["loss"])
    version = best.export(estimator, f"{root}/served", None, {"loss": 1.0}, False)
    assert version.startswith(f"{root}/served/")
    assert_serves(version, f"{root}/model")
    assert best.export(estimator, f"{root}/served", None, {"loss": 2.0}, False) is None


@pytest.mark.parametrize("stop", ["max_steps", "input"])
def test_train_and_evaluate_exports_after_each_evaluation(tmp_path, stop):
    (tmp_path / "card.txt").write_text("low rank")
    served = exporter(exports_to_keep=2, assets_extra={"docs/card.txt": tmp_path / "card.txt"})
    limit = {"max_steps": 12} if stop == "max_steps" else {}
    _, (last,) = tf.estimator.train_and_evaluate(
        estimator_of(tmp_path, use_cache(model_fn_of(assigned))),
        tf.estimator.TrainSpec(
            batches(None if limit else 12), hooks=[FinalizeHook(tmp_path)], **limit
        ),
        tf.estimator.EvalSpec(batches(1), exporters=served, throttle_secs=0),
    )
    earlier, newest = versions(tmp_path / "export" / "served")
    assert str(newest) == last
    assert_serves(earlier, tmp_path / "model.ckpt-10")
    assert_serves(newest, tmp_path)
    assert (newest / "assets.extra/docs/card.txt").read_text() == "low rank"


def test_the_best_so_far_survives_a_restart(trained, tmp_path):
    def lower(current_eval_result, best_eval_result):
        assert best_eval_result["per_class"].shape == (2,)
        return current_eval_result["loss"] < best_eval_result["loss"]

    def offer(loss, step):
        restarted = exporter(compare_fn=lower, exports_to_keep=1)
        metrics = {"loss": np.float32(loss), "per_class": np.ones(2), "summary": b"\xff"}
        checkpoint = trained / f"model.ckpt-{step}"
        return restarted.export(estimator_of(trained), tmp_path, checkpoint, metrics, False)

    offers = [("nan", 0), (0.7, 5), (0.7, 12), (0.9, 12), (0.1, 10), (0.5, 12)]
    assert [bool(offer(*each)) for each in offers] == [False, True, False, False, True, False]
    (best,) = versions(tmp_path)
    assert_serves(best, trained / "model.ckpt-10")

    (best / "assets.extra/finalizer_evaluation.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="newer release"):
        offer(0.0, 12)


def test_an_evaluator_passes_over_a_checkpoint_that_retention_deleted(trained, tmp_path):
    arguments = estimator_of(trained), tmp_path
    assert exporter().export(*arguments, trained / "model.ckpt-1", {}, False) is None
    with pytest.raises(InputError, match="There is no checkpoint"):
        exporter().export(*arguments, tmp_path / "model.ckpt-1", {}, False)


def test_an_untrained_model_is_refused_even_with_a_warm_start(trained, tmp_path):
    with pytest.raises(InputError, match="Train the model first"):
        export(estimator_of(tmp_path, warm_start_from=str(trained)))


def test_another_models_or_a_damaged_checkpoint_is_explained(trained, tmp_path):
    model_fn = model_fn_of(lambda _: precompute("C", lambda: undeclared() + owned("extra")))
    with pytest.raises(InputError, match=r"model.ckpt-12.*extra not found"):
        export(estimator_of(trained, model_fn), tmp_path / "served")
    estimator = estimator_of(tmp_path).train(batches(1))
    next(tmp_path.glob("model.ckpt-1.data*")).write_bytes(b"cut")
    with pytest.raises(InputError, match="truncated or damaged"):
        export(estimator)
    assert not (tmp_path / "served").exists()


def test_a_declaration_on_the_request_is_refused(trained, tmp_path):
    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(
            mode, precompute("C", lambda: features["x"] @ factors()[0])
        )

    with pytest.raises(InputError, match=r"'C'.*an input"):
        export(estimator_of(trained, model_fn), tmp_path)


def test_given_inputs_and_no_check(trained, tmp_path):
    estimator = estimator_of(trained)
    assert_serves(export(estimator, tmp_path, inputs={"x": X}), trained)
    assert_serves(export(estimator, tmp_path, verify=False), trained)
    with pytest.raises(InputError, match="wrong"):
        export(estimator, tmp_path, inputs={"wrong": X})
    assert len(versions(tmp_path)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exports_to_keep": 0}, "exports_to_keep"),
        ({"compare_fn": lambda only: True}, "compare_fn"),
        ({"assets_extra": {"../up": "file"}}, "inside assets.extra"),
        ({"assets_extra": ["file"]}, "must be a dict"),
        ({"server": "embeded"}, "embeded"),
        ({"inputs": os.path.dirname(__file__)}, "the folder"),
        ({"inputs": 3}, "Pass a file's path"),
        ({"as_txt": True}, "Unknown option 'as_txt'"),
    ],
)
def test_bad_options_are_refused_before_training(options, message):
    with pytest.raises(InputError, match=message):
        exporter(**options)


def test_an_absent_server_is_refused_by_the_task_that_would_export(monkeypatch, tmp_path):
    def make(task):
        config = {"cluster": {"chief": ["a"], "worker": ["b"]}, "task": {"type": task}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config if task else {}))
        return FinalizeExporter("best", receiver, server="binary")

    monkeypatch.setenv("PATH", str(tmp_path))
    assert make("worker").name == make("chief").name == "best"
    for task in ("evaluator", None):
        with pytest.raises(CheckError, match="on PATH"):
            make(task)
    assert FinalizeExporter("unchecked", receiver, server="binary", verify=False)


def test_an_extra_file_that_training_may_write_gets_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    exporter(assets_extra={"words": tmp_path / "words.txt"})
    assert [line.split()[0] for line in caplog.messages] == ["assets_extra"]


def test_missing_requests_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        exporter(inputs=tmp_path / "requests.npz")
    (tmp_path / "requests.npz").touch()
    with pytest.raises(InputError, match="is empty"):
        exporter(inputs=tmp_path / "requests.npz")


def test_a_receiver_that_needs_arguments_is_refused():
    with pytest.raises(InputError, match="no arguments"):
        FinalizeExporter("best", lambda params: receiver())


def test_bad_arguments_of_export_estimator(trained, tmp_path):
    with pytest.raises(InputError, match="export_model"):
        export(tf.Module(), tmp_path)
    with pytest.raises(InputError, match="without calling it"):
        export(estimator_of(trained), tmp_path, None)
    with pytest.raises(InputError, match="not a file"):
        export(estimator_of(trained), tmp_path, assets_extra={"card": tmp_path / "absent"})
