"""What --json prints: the same keys whether a command passes or fails, and then its `error`."""

from __future__ import annotations

import dataclasses
import json
import pkgutil
import re
from typing import Any

import typer

from finalizer.base.errors import FinalizerError
from finalizer.base.imports import import_tensorflow
from finalizer.base.reports import Report, plain
from finalizer.check.report import VerifyReport

OPTIONS_FILE = "finalizer.options_file"  # Where a context's `meta` has that file's path.

REPORT_OF = {
    "inspect": "finalizer:FinalizeReport",
    "finalize": "finalizer:FinalizeReport",
    "graft": "finalizer:GraftReport",
    "verify": "finalizer:VerifyReport",
    "compare": "finalizer:CompareReport",
    "bench": "finalizer:BenchReport",
    "publish": "finalizer.release.publishing.reports:PublishReport",
    "versions": "finalizer:VersionsReport",
    "promote": "finalizer:PromoteReport",
    "rollback": "finalizer:RollbackReport",
}
# These are declared beside code that needs TensorFlow.
SLOW_REPORT_OF = {
    "demo": "finalizer.demo.run:DemoReport",
    "predict": "finalizer.serving.predict_report:PredictReport",
}
_NOT_RECORDED = ("as_json", "verbose", "everything")
_SECRET_NAME = re.compile("private|token|secret|password|credential|header|authorization")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\S*=\S*")
_HIDDEN = "***"


def print_report(context: typer.Context, report: Report) -> None:
    _print(report.to_dict() | _options_used(context))


def print_failure(context: typer.Context, command: str, error: FinalizerError) -> None:
    """What is not known is null."""
    kind = _report_type(command, context)
    names = [each.name for each in dataclasses.fields(kind) if each.repr]
    content = {"format_version": Report.format_version} | dict.fromkeys(names)
    if isinstance(error.report, kind):
        content |= plain(error.report)
    elif isinstance(error.report, VerifyReport) and "check" in content:
        content["check"] = plain(error.report)
    content |= error.progress
    _print(content | _options_used(context) | {"error": _without_secrets(str(error))})


def _report_type(command: str, context: typer.Context) -> Any:
    is_curl = context.params.get("curl")
    if command in REPORT_OF and not is_curl:
        return pkgutil.resolve_name(REPORT_OF[command])
    import_tensorflow()
    name = "finalizer.release.curl:CurlReport" if is_curl else SLOW_REPORT_OF[command]
    return pkgutil.resolve_name(name)


def _options_used(context: typer.Context) -> dict[str, Any]:
    """Those that a flag or the file set, by their keys."""
    options = {}
    for each in context.command.params:
        source = context.get_parameter_source(each.name or "")
        is_set = source is not None and source.name == "COMMANDLINE"
        if is_set and each.param_type_name == "option" and each.name not in _NOT_RECORDED:
            key, value = each.opts[0].removeprefix("--"), context.params[each.name or ""]
            options[key] = _HIDDEN if _SECRET_NAME.search(key) else _without_secrets(value)
    return {"options": options, "options_file": context.meta.get(OPTIONS_FILE)}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_secrets(each) for each in value]
    if not isinstance(value, str):
        return value
    if "PRIVATE KEY-----" in value:
        return _HIDDEN
    return _SECRET_IN_URL.sub(_HIDDEN, value) if "://" in value else value


def _print(content: dict[str, Any]) -> None:
    typer.echo(json.dumps(plain(content), indent=2, allow_nan=False))
