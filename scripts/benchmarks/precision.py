"""What `--tables` and `--products` gain over the same model finalized in float32."""

from pathlib import Path

import numpy as np
import tensorflow as tf

import finalizer
from finalizer.rewrite.passes.lower.quantised_tables import SHARED

from .costs import Rows
from .workloads.exports import export
from .workloads.public_models import public_model
from .workloads.weights_only import Served, normal

_TABLE_ROWS, _TABLE_WIDTH, _IDS_PER_ROW = 2_000_000, 64, 20


def _finalized(source: Path, folder: Path, requests: list, **options: object) -> str:
    """The loss that was measured, in words."""
    report = finalizer.finalize(source, folder, requests, verify=bool(options), **options)
    if not report.precision:
        return ""
    measures = report.precision.comparison.outputs[0].measures
    name, measure = next((name, each) for name, each in measures.items() if each.limit)
    reduced = " and ".join(report.precision.reduced) or "nothing narrowed"
    shared = " with one scale" * any(each.rule == SHARED.name for each in report.rewrites)
    return f"{reduced}{shared}, {name} {measure.mean:.5g}"


def narrow_tables(scratch: Path) -> Rows:
    def serve(m: Served, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(tf.reduce_mean(tf.gather(m.table, x), 1) @ m.hidden) @ m.head

    def requests(rows: int) -> list[dict[str, np.ndarray]]:
        ids = np.random.default_rng(rows).integers(
            0, _TABLE_ROWS, (64, rows, _IDS_PER_ROW), "int32"
        )
        return [{"x": each} for each in ids]

    source, full, rows = scratch / "source", scratch / "float32", []
    table = normal(_TABLE_ROWS, _TABLE_WIDTH, scale=1)
    model = Served(serve, table=table, hidden=normal(_TABLE_WIDTH, 256), head=normal(256, 1))
    export(model, requests(1)[0]["x"], source)
    _finalized(source, full, requests(256)[:4])
    model.table = tf.Variable(table[:1])
    export(model, requests(1)[0]["x"], scratch / "idle")
    no_table = [{"x": 0 * requests(1)[0]["x"]}]
    idle = finalizer.bench(scratch / "idle", inputs=no_table, seconds=0.1).model.memory_bytes
    # The tighter threshold needs a scale for each row.
    for kind, drift in (("float16", 0.02), ("int8", 0.02), ("int8", 0.006)):
        folder, within = scratch / f"{kind}-{drift}", {"max_drift": drift}
        loss = _finalized(source, folder, requests(256)[:4], tables=kind, within=within)
        reports = {size: finalizer.bench(folder, full, requests(size)) for size in (1, 256)}
        new, old = reports[1].model, reports[1].reference
        results = [f"{new.disk_bytes / old.disk_bytes:.2f}x on disk"]
        if idle and new.memory_bytes and old.memory_bytes:
            share = (new.memory_bytes - idle) / (old.memory_bytes - idle)
            results.append(f"{share:.2f}x in memory, above a server with a table of one row")
        results += (
            f"batch of {size}: {each.speedup.as_speedup()}" for size, each in reports.items()
        )
        rows.append((f"A {table.nbytes / 1e6:.0f} MB table: {loss}", "; ".join(results)))
    return rows


def narrow_products(scratch: Path) -> Rows:
    def request(rows: int, tokens: int) -> dict[str, np.ndarray]:
        ids = np.random.default_rng(rows).integers(1000, 30_000, (rows, tokens), "int32")
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}

    source, full, narrow = public_model("minilm"), scratch / "float32", scratch / "bfloat16"
    sizes = [(1, 32), (1, 128), (16, 64)]
    requests = [request(*size) for size in sizes]
    _finalized(source, full, requests)
    loss = _finalized(source, narrow, requests, products="bfloat16", within={"min_cosine": 0.999})
    return [
        (
            f"MiniLM, {rows} x {tokens} tokens: {loss}",
            finalizer.bench(narrow, full, [request(rows, tokens)]).speedup.as_speedup(),
        )
        for rows, tokens in sizes
    ]


COSTS = {"narrow-tables": narrow_tables, "narrow-products": narrow_products}
