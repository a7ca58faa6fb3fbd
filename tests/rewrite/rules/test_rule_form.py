"""What the driver does for every rule, and the order in which rules run."""

import sys

import pytest
import tensorflow as tf

from finalizer.graph.patterns import fixed, op
from finalizer.rewrite import passes
from finalizer.rewrite.decisions import Decisions, Numerics
from finalizer.rewrite.forms.matmuls import why_not_regrouped
from finalizer.rewrite.passes import order
from finalizer.rewrite.passes.base import Pass
from finalizer.rewrite.passes.lower import barriers
from finalizer.rewrite.passes.rule import Replacement, decline_if, require, rule
from finalizer.rewrite.tags import Condition
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights


@rule(op("AddV2", op("Mul", "x", fixed("a")), op("Mul", "x", fixed("b"))))
def common_factor(at, found):
    at.require_private(found)
    decline_if(why_not_regrouped(at.graph.dtype(found["x"])))
    result = at.build.mul(found["x"], at.build.add(found["a"], found["b"]))
    return Replacement(result, "two scales became one", if_faster=True)


def two_scales(x):
    return x * weight(8) + weight(8, seed=1) * x


def after(run, build=tf.square, **settings):
    return SmallGraph(build, x=[None, 8], **settings).after(Pass("test", Numerics.ROUNDING, run))


def as_mul(at, found):
    return Replacement(at.build.mul(found["x"], found["x"]), "multiplied")


def test_a_rule_replaces_its_pattern():
    small = after(common_factor, two_scales)
    assert (small.live_ops, small.rules, small.reasons) == (["Mul"], ["test"], "")
    small.assert_same(x=weights(3, 8))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: x * weight(8) + x * tf.sin(x), ""),
        (lambda x: {"z": (z := x * weight(8)), "y": z + x * weight(8, seed=1)}, "is also used by"),
        (lambda x: tf.floor(two_scales(x)), "its result reaches Floor"),
    ],
)
def test_only_a_failed_condition_is_reported(build, reason):
    small = after(common_factor, build)
    assert small.changed == [False]
    assert reason in small.reasons and bool(reason) == bool(small.reasons)


def test_a_declined_attempt_leaves_no_node_and_no_condition_for_the_next():
    sizes = []

    @rule(op("Mul", "x", fixed("w")))
    def half_built(at, found):
        sizes.append(len(at.graph.nodes))
        at.require_of_weight(found["w"], lambda _: "never")
        at.build.add(found["x"], 1)
        require(False, "it thought again")

    small = after(half_built, two_scales)
    assert sizes[0] == sizes[1] and small.reasons == "it thought again | it thought again"
    assert not any(node.tagged(Condition) for node in small.workspace.graph.nodes.values())


@pytest.mark.parametrize(
    ("flags", "live", "reasons"),
    [({}, "Square", "vetoed"), ({"silent": True}, "Square", ""), ({"always": True}, "Mul", "")],
)
def test_a_veto_stops_any_rule_but_a_safeguard(flags, live, reasons):
    vetoed = Decisions(disabled={"test": "vetoed"})
    small = after(rule(op("Square", "x"), **flags)(as_mul), decisions=vetoed)
    assert (small.live_ops, small.reasons) == ([live], reasons)


def test_the_first_alternative_that_applies_wins():
    square = rule(op("Square", "x"))
    never, dropped = square(lambda *_: require(None)), square(lambda _, m: Replacement(m["x"]))
    assert after(never | square(as_mul) | dropped).live_ops == ["Mul"]


def test_a_replacement_for_some_readers_may_read_the_old_result():
    @rule(op("Square", "x"))
    def negated_for_sin(at, _):
        readers = [user for user in at.graph.users(at.node.name) if user.op == "Sin"]
        return Replacement(at.build.op("Neg", [at.node.tensor]), readers=readers)

    small = after(negated_for_sin, lambda x: {"a": tf.sin(y := tf.square(x)), "b": tf.exp(y)})
    old, new = small.answers(x=weights(2, 8))
    assert new["a"] == pytest.approx(-old["a"]) and new["b"] == pytest.approx(old["b"])


ORDER = """hoist, hoist, split module, keep NaN, barrier, grouped convolution, single kernel,
idle op, tensordot, partitioned table, sparse look-up, dense indicator, shared ids, low rank,
matrix chain, only what is read, once per request, once per request, per-id table, scale and shift,
siblings, partly weights-only, once per request, one-hot look-up, partly weights-only,
joined look-ups, summed look-ups, joined ids, joined numbers, layer norm, flat product, layout,
single pixel, scale and shift, input scale, reshapes, activation, reshapes, early stride, residual,
padding, layout, head transpose, barrier, barrier, barrier, keep NaN, barrier, narrow table,
narrow product"""


def test_the_rules_keep_their_order():
    """A new rule may come anywhere between them."""
    names = (each.name for each in order.PASSES)
    assert [name for name in map(str.strip, ORDER.split(",")) if name not in names] == []
    alike = [barriers.MARK, barriers.SUMS, barriers.RESHAPES, barriers.SWISH]
    assert [each for each in order.PASSES if each in alike] == alike


@pytest.fixture
def with_a_new_file(tmp_path, monkeypatch):
    def find(place):
        (tmp_path / "new.py").write_text(
            "from finalizer.rewrite.passes.base import Numerics, Pass, Stage\n"
            f"PASS = Pass('new', Numerics.EXACT, print, {place})"
        )
        return [each.name for each in order._find_passes()]

    monkeypatch.setattr(passes, "__path__", [*passes.__path__, str(tmp_path)])
    yield find
    del sys.modules[f"{passes.__name__}.new"], passes.new


def test_a_new_file_is_all_that_a_new_rule_needs(with_a_new_file):
    names = with_a_new_file("Stage.FUSE + 55")
    assert names.index("residual") < names.index("new") < names.index("padding")


def test_a_rule_with_no_place_is_an_error(with_a_new_file):
    with pytest.raises(ValueError, match=r"new\.PASS has no place"):
        with_a_new_file("")
