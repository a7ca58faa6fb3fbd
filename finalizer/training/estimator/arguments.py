"""The arguments of `export_estimator` and `FinalizeExporter`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from finalizer.base.arguments import Accepted, takes_arguments
from finalizer.base.options import option
from finalizer.storage.files import PathLike
from finalizer.training.estimator.availability import require_estimator
from finalizer.training.estimator.best_export import CompareFn
from finalizer.training.export_options import ExporterOptions

_RECEIVER = "A function that returns a `ServingInputReceiver`."
_FUNCTION = Accepted(
    "a function of no arguments (pass it without calling it)", lambda fn: takes_arguments(fn, 0)
)


class ExportArguments(ExporterOptions):
    estimator: Any = option("A trained `tf.estimator.Estimator`.", kw_only=False)
    export_base: PathLike = option("The folder of numbered versions.", kw_only=False)
    serving_input_receiver_fn: Callable[[], Any] = option(
        _RECEIVER, kw_only=False, flag=None, accepts=_FUNCTION
    )
    checkpoint_path: PathLike | None = option(
        "A prefix or a model folder. By default the latest checkpoint.", default=None
    )

    def __post_init__(self) -> None:
        require_estimator("export_estimator")
        super().__post_init__()


class ExporterArguments(ExporterOptions):
    name: str = option(
        "The export base is MODEL_DIR/export/NAME.",
        kw_only=False,
        flag=None,
        accepts=Accepted(
            "a name for its folder", lambda name: isinstance(name, str) and name != ""
        ),
    )
    serving_input_receiver_fn: Callable[[], Any] = option(
        _RECEIVER, kw_only=False, flag=None, accepts=_FUNCTION
    )
    compare_fn: CompareFn | None = option(
        "If given, export only when `compare_fn(best_eval_result, current_eval_result)` is true.",
        default=None,
    )

    def __post_init__(self) -> None:
        require_estimator("FinalizeExporter")
        super().__post_init__()
