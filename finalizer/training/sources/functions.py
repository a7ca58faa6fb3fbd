"""The public functions that take a SavedModel, made to take any source."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect as introspection
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

from finalizer.inputs.read import reading_once
from finalizer.measure.speed.files import write_page
from finalizer.measure.speed.report import BenchReport
from finalizer.release import benchmark, comparison, grafting
from finalizer.release import finalize as finalizing
from finalizer.release import verify as verifying
from finalizer.release.publishing import publish as publishing
from finalizer.training.sources.opening import Sources

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MODELS, _DONORS = ("source", "model", "reference"), ("checkpoints", "sources")
_TARGETS = ("destination", "export_base")


def _of_keywords(
    function: Callable[Arguments, Result], *, is_own_reference: bool = False
) -> Callable[Arguments, Result]:
    signature = introspection.signature(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            values = signature.bind(*args, **keywords).arguments
        except TypeError:
            values = None
        if values is None:  # The function's own error names the nearest option.
            return function(*args, **keywords)
        with _opened(values, is_own_reference) as (sources, paths):
            result = sources.relabelled(function(**values | paths))  # type: ignore[call-arg]
            if paths and isinstance(result, BenchReport) and result.html:
                write_page(result, result.html)  # Again, now that it names the user's files.
            return result

    return call


def _of_options(
    function: Callable[[Any], Result], *, is_own_reference: bool = False
) -> Callable[[Any], Result]:
    @functools.wraps(function)
    def call(given: Any) -> Result:
        with _opened(vars(given), is_own_reference) as (sources, paths):
            opened = dataclasses.replace(given, **paths) if paths else given
            return sources.relabelled(function(opened))

    return call


@contextlib.contextmanager
def _opened(
    values: Mapping[str, Any], is_own_reference: bool
) -> Iterator[tuple[Sources, dict[str, Any]]]:
    """The arguments that change. With `is_own_reference`, a model without one is its own."""
    targets = [values[name] for name in _TARGETS if name in values]
    with reading_once(), Sources(targets) as sources:
        paths = {name: sources.saved_model(values.get(name)) for name in _MODELS}
        if is_own_reference and values.get("verify", True):
            paths["reference"] = sources.reference_for(paths["model"], paths["reference"])
        paths |= {name: sources.donors(values.get(name)) for name in _DONORS}
        yield sources, {name: new for name, new in paths.items() if new is not values.get(name)}


inspect = _of_keywords(finalizing.inspect)
finalize = _of_keywords(finalizing.finalize)
verify = _of_keywords(verifying.verify, is_own_reference=True)
compare = _of_keywords(comparison.compare)
bench = _of_keywords(benchmark.bench)
publish = _of_keywords(publishing.publish, is_own_reference=True)
graft = _of_keywords(grafting.graft)

# For the commands that print more than those functions return.
publish_and_report = _of_options(publishing.publish_and_report, is_own_reference=True)
graft_checkpoint = _of_options(grafting.graft_checkpoint)
