"""The differential fuzzer: a seeded run, and proof that it can fail."""

import pytest
from fuzzing.fuzzer import Fuzzer
from fuzzing.patterns import PATTERNS
from fuzzing.programs import Program, Step

from finalizer.rewrite import pipeline
from finalizer.rewrite.passes import order
from finalizer.rewrite.passes.lower import barriers, keep_nan

pytestmark = pytest.mark.slow
# So that no rule depends on the luck of the draw.
RARE = [Step("cached_kernel", 0, "loop"), Step("numeric_columns", 1), Step("padded_depthwise", 1)]
RARE += [Step("tied_kernel", 0), Step("transposed_kernel", 0), Step("tiled_user", 3)]
RARE += [Step("repeated_row", 1)]
RARE += [Step("squeeze_and_excite", seed) for seed in range(3)]


@pytest.fixture(scope="module")
def fuzzer():
    with Fuzzer() as running:
        yield running


def test_every_rule_fires_and_no_answer_differs(fuzzer):
    programs = [Program.drawn(seed) for seed in range(2 * len(PATTERNS))]
    programs += [Program((step,), declared=(("users", 1),)) for step in RARE]
    programs.append(Program((RARE[0],), tf1_control_flow=True))
    assert [str(each) for program in programs for each in fuzzer.findings(program)] == []
    assert fuzzer.silent_rules() == []


CORNERS = {
    "a NaN after an assertion before a fused ReLU": Program(
        (Step("fields", 13798305), Step("repeated_row", 2140691)),
        declared=(("batch", 3), ("users", 1)),
        width=8,
        eager=False,
        request_seed=230921316,
    ),
    "a NaN in a source that oneDNN refuses": Program(
        (Step("experts", 12820952), Step("batch_norm", 15544802)), width=8, request_seed=230921333
    ),
    "a NaN that reaches a fused ReLU in a TF1 loop": Program(
        (Step("low_rank", 810829), Step("low_rank", 6774047, "loop")),
        width=8,
        tf1_control_flow=True,
        request_seed=497774957,
    ),
    "a slice of five axes on a GPU": Program((Step("channels_first", 13470843),), width=8),
    "a mask beside a constant causal one": Program(
        (Step("masked_encoder", 16187030, "carried"),),
        declared=(("batch", 1), ("length", 6)),
        width=32,
        request_seed=384033862,
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_rare_program_keeps_its_answers(fuzzer, name):
    assert [str(each) for each in fuzzer.findings(CORNERS[name])] == []


def kinds(fuzzer, pattern, seeds=range(4)):
    programs = (Program((Step(pattern, seed),)) for seed in seeds)
    return {each.kind: each.text for program in programs for each in fuzzer.findings(program)}


def without(monkeypatch, rule):
    monkeypatch.setattr(order, "PASSES", [each for each in order.PASSES if each is not rule])


def test_it_finds_a_lost_nan_and_shrinks_the_program(fuzzer, monkeypatch):
    without(monkeypatch, keep_nan.PASS)
    steps = (Step("id_tower", 0, "call"), Step("end_of_a_stage", 0), Step("fields", 0))
    finding, *_ = fuzzer.findings(Program(steps, declared=(("batch", 3),)))
    assert finding.kind == "non-finite"
    assert fuzzer.shrunk(finding).program == Program((Step("end_of_a_stage", 0),))


def test_it_finds_a_fused_sum_that_checks_no_shapes(fuzzer, monkeypatch):
    without(monkeypatch, barriers.SUMS)
    assert {"broadcasting", "ill-sized"} <= kinds(fuzzer, "looked_up_part").keys()


def test_it_finds_a_request_that_is_refused_without_naming_the_input(fuzzer, monkeypatch):
    monkeypatch.setattr(pipeline, "add_input_checks", lambda _: None)
    assert {"ill-sized", "vector"} <= kinds(fuzzer, "wide_and_deep").keys()
