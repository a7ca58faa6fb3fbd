"""What TF Serving rejects though Python accepts it, whichever runtime makes the check."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from finalizer.base.jax_versions import OLDER_MODULE_VERSION, OLDER_STABLEHLO, stablehlo_version
from finalizer.check.reference.probing import SignatureProbe, batch_size, tells_of_missing_state
from finalizer.check.report import Flag, SignatureReport
from finalizer.runtime.effects import PYTHON_OPS, is_compiled, needs_xla
from finalizer.runtime.meta_graph import (
    called_functions,
    init_op_of,
    is_finalized,
    is_pinned_elsewhere,
    needed_ops,
    nodes_behind,
    reachable_nodes,
    signatures_of,
)
from finalizer.runtime.op_libraries import is_custom

_NO_PYTHON = "TF Serving runs no Python. Replace tf.py_function and tf.numpy_function with ops."
_XLA = "It is XLA-compiled: start TF Serving with --xla_cpu_compilation_enabled."
JAX_VERSION = "jax_version"
_NEWER_MODULE = (
    "`finalize` writes an older version if tf-finalizer[jax] is installed, unless the module is "
    "sharded or needs a newer op. Otherwise check on a newer TF Serving (--server, --image)."
)
_REFUSED_MODULE = re.compile(r"XlaCallModuleOp with version (\d+) is not supported by .*?<= (\d+)")
# How the names begin of the ops that the official build adds: Decision Forests', then TF Text's.
_ADDED_OPS = (
    *("SimpleMLCreateModel", "SimpleMLInference", "SimpleMLLoadModel"),
    *("TFText>", "CaseFoldUTF8", "ConstrainedSequence", "FastBertNormalize", "FastWordpiece"),
    *("FindSourceOffsets", "MaxSpanningTree", "NormalizeUTF8", "PhraseTokenize", "RegexSplit"),
    *("RougeL", "SentenceFragments", "Sentencepiece", "SplitMergeTokenize", "TokenizerFromLogits"),
    *("UnicodeScriptTokenize", "WhitespaceTokenize", "WordpieceTokenize"),
)
_MISSING_STATE = (
    "A variable or table is missing in a session, though tf.saved_model.load may find it. "
    "Export a Keras 3 model with model.export, and give a TF1 table a main_op."
)


def graph_flags(meta_graph: Any) -> Iterator[Flag]:
    graph_def = meta_graph.graph_def
    if found := sorted({node.op for node in graph_def.node} & PYTHON_OPS):
        message = f"A graph that holds {found[0]} does not load, even unused. {_NO_PYTHON}"
        yield Flag("python_op", None, message, is_fatal=True)
    if pinned := next(filter(is_pinned_elsewhere, graph_def.node), None):
        message = (
            f"{pinned.name} is pinned to {pinned.device}, which a CPU server lacks. "
            "`finalizer finalize` removes such pins."
        )
        yield Flag("device", None, message, is_fatal=True)
    custom = filter(is_custom, needed_ops(meta_graph))
    if lacking := sorted(op for op in custom if not op.startswith(_ADDED_OPS)):
        message = (
            f"The official TF Serving lacks {', '.join(lacking)}. "
            "Serve the model with a build that links the library of these ops."
        )
        yield Flag("custom_op", None, message, is_fatal=False)
    compiled = {f.signature.name for f in graph_def.library.function if is_compiled(f)}

    def uses_xla(nodes: list[Any]) -> bool:
        return any(
            needs_xla(n) or compiled.intersection([n.op, *called_functions(n)]) for n in nodes
        )

    if uses_xla(nodes_behind(graph_def, [init_op_of(meta_graph) or ""])):
        yield Flag("xla", None, _XLA, is_fatal=False)
    for name, signature in signatures_of(meta_graph).items():
        nodes = reachable_nodes(graph_def, signature)
        if not found and (ops := sorted({node.op for node in nodes} & PYTHON_OPS)):
            yield Flag("python_op", name, f"It runs {ops[0]}: {_NO_PYTHON}", is_fatal=True)
        if uses_xla(nodes):
            yield Flag("xla", name, _XLA, is_fatal=False)
        modules = (node for node in nodes if node.op == "XlaCallModule")
        if cause := next(filter(None, (_why_too_new(each, meta_graph) for each in modules)), None):
            yield Flag(JAX_VERSION, name, f"{cause} {_NEWER_MODULE}", is_fatal=True)


def _why_too_new(node: Any, meta_graph: Any) -> str | None:
    """A plain export's StableHLO may be newer in name alone. `finalize` has tried an older one."""
    if (version := node.attr["version"].i) > OLDER_MODULE_VERSION:
        most = OLDER_MODULE_VERSION
        return f"Its JAX module has version {version}, and TF Serving 2.19 takes at most {most}."
    written = stablehlo_version(node.attr["module"].s) if is_finalized(meta_graph) else None
    if written and _numbers(written) > _numbers(OLDER_STABLEHLO):
        return f"Its JAX module is StableHLO {written}; TF Serving 2.19 reads {OLDER_STABLEHLO}."
    return None


def _numbers(version: str) -> list[int]:
    return list(map(int, version.split(".")))


def refused_module(error: str) -> str | None:
    """The cause and the fix, if a server's error says that a JAX module is too new for it."""
    if "Cannot deserialize computation" in error:
        cause = "This server cannot read the JAX module, whose StableHLO is newer than its own."
    elif found := _REFUSED_MODULE.search(error):
        cause = f"The JAX module has version {found[1]}, and this server takes at most {found[2]}."
    else:
        return None
    return f"{cause} {_NEWER_MODULE}"


def signature_flags(probe: SignatureProbe, *, batching: bool) -> Iterator[Flag]:
    if probe.lacks_state:
        yield Flag("missing_state", probe.name, _MISSING_STATE, is_fatal=True)
    if not batching or not probe.signature.is_dense:
        return
    ports = probe.signature.inputs
    if problem := _unbatchable(probe):
        message = f"TF Serving cannot batch its requests: {problem}. Serve it without batching."
        yield Flag("batching", probe.name, message, is_fatal=True)
    elif keys := [k for k, port in ports.items() if port.shape is None or None in port.shape[1:]]:
        message = (
            f"The length of {', '.join(map(repr, keys))} can vary. TF Serving fails a batch of "
            "requests whose lengths differ, and pad_variable_length_inputs changes their answers. "
            "Pad to one length in the client."
        )
        yield Flag("batching", probe.name, message, is_fatal=False)


def failure_flags(signatures: Iterable[SignatureReport]) -> list[Flag]:
    """For state that the reference has and the served model lacks."""
    failed = {
        s.name for s in signatures if s.status == "failed" and tells_of_missing_state(s.reason)
    }
    return [Flag("missing_state", name, _MISSING_STATE, is_fatal=True) for name in sorted(failed)]


def _unbatchable(probe: SignatureProbe) -> str | None:
    if not probe.signature.inputs:
        return "it takes no input"
    for request, answer in zip(probe.requests, probe.answers, strict=True):
        if (size := batch_size(request)) is None:
            return "its inputs do not share a first dimension"
        for key, value in answer.items():
            if value.shape[:1] != (size,):
                return f"output {key!r} has shape {list(value.shape)} for a batch of {size}"
    # Requests of a single size may match an output's first dimension by chance.
    for key, port in probe.signature.outputs.items():
        if port.shape and port.shape[0]:
            return f"output {key!r} has a fixed first dimension of {port.shape[0]}"
    return None
