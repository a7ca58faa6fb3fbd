"""The arguments of each function that works on SavedModels, and of the command of its name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from finalizer.base.arguments import Names, whole_number
from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.check.options import (
    BatchingOption,
    CheckChoices,
    InputsOption,
    LatencyOption,
    ThresholdOptions,
)
from finalizer.measure.speed.options import BenchOptions
from finalizer.release.options.connection import RunningServerOptions
from finalizer.release.options.labels import LabelOptions
from finalizer.release.options.replacing import RefreshOptions
from finalizer.release.options.shared import KEEP, BuildOptions, TagsOption, VersionOptions
from finalizer.rewrite.options import PlanOptions

if TYPE_CHECKING:
    from finalizer.storage.files import PathLike

SWEEP_FOLDER = "serving_settings"
_MODEL = "A SavedModel's folder, a .keras or .h5 file, or an MLflow model's folder."
_REFERENCE = (
    "The model whose answers are right. Without one, a served SavedModel is compared with itself "
    "in a session, and a Keras file's export with the Keras model."
)


class InspectArguments(InputsOption, PlanOptions, TagsOption):
    model: PathLike = option(_MODEL, kw_only=False, flag="MODEL")


class _Folders(Options):
    """As the last base, it puts these before the positional `inputs`."""

    source: PathLike = option(f"{_MODEL} It is never changed.", kw_only=False, flag="SOURCE")
    destination: PathLike = option(
        "The folder to write. It must not exist yet, and appears only if the check passes.",
        kw_only=False,
        flag="DESTINATION",
    )


class FinalizeArguments(BuildOptions, LatencyOption, TagsOption, RefreshOptions, _Folders):
    inputs: Any = option(default=None, kw_only=False)


class PublishArguments(VersionOptions, BatchingOption, TagsOption, LabelOptions):
    model: PathLike = option(f"{_MODEL} It is never changed.", kw_only=False, flag="MODEL")
    export_base: PathLike = option(
        "The folder of numbered versions, which a server gets as --model_base_path.",
        kw_only=False,
        flag="EXPORT_BASE",
    )
    reference: PathLike | None = option(_REFERENCE, default=None, metavar="SOURCE")
    keep: int | None = option(KEEP, default=None, accepts=whole_number(1), metavar="N")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.verify and (self.reference is not None or self.inputs is not None):
            raise InputError("A reference and inputs are for the check. Drop them, or --no-verify.")


class _Models(Options):
    """As the last base, it puts these before the positional `inputs` and `server`."""

    model: PathLike | None = option(
        _MODEL,
        kw_only=False,
        in_python="None for a running server.",
        in_command="Leave it out with --server HOST:PORT.",
        flag="MODEL",
    )
    reference: PathLike | None = option(_REFERENCE, kw_only=False, metavar="SOURCE")


class VerifyArguments(RunningServerOptions, CheckChoices, BatchingOption, TagsOption, _Models):
    inputs: Any = option(default=None, kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.is_running:
            self._require_folder(self.model)
        elif self.model is not None or self.images:
            raise InputError(
                f"{self.server} serves its own model, so drop the model folder and any --image."
            )
        elif self.reference is None or not self.model_name:
            raise InputError("A running server needs --model-name and --reference.")


class CompareArguments(InputsOption, ThresholdOptions, TagsOption, _Models):
    model: PathLike = option(f"The new model. {_MODEL}", kw_only=False, in_python="", in_command="")
    reference: PathLike = option(
        "The model to compare it with, such as the one in service.",
        kw_only=False,
        metavar="OTHER",
    )
    inputs: Any = option(default=None, kw_only=False)
    signatures: Names = option(
        "Compare only these signatures. By default, all that have requests.",
        default=(),
        flag="--signature",
        metavar="NAME",
        repeats=True,
    )


class BenchArguments(BenchOptions, RunningServerOptions, InputsOption, TagsOption, _Models):
    reference: PathLike | None = option(
        "Another model, measured in turn with the first to give the speed-up.",
        default=None,
        kw_only=False,
    )
    inputs: Any = option(default=None, kw_only=False)
    reference_version: int | None = option(
        "Another version on a running server, to measure against.", default=None, metavar="N"
    )
    sweep_output: PathLike | None = option(
        "A new folder for the best flags and batching config that `sweep` finds.",
        default=None,
        in_command=f"By default, {SWEEP_FOLDER}.",
        metavar="FOLDER",
    )
    html: PathLike | None = option(
        "Write the report to this file, as one page with charts.", default=None, metavar="FILE"
    )
    image: str | None = option("The container image to serve with.", default=None)
    imports: Names = option(
        "Packages with custom ops, for the embedded server's process to import.",
        default=(),
        flag=None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sweep_output is not None and not self.sweep:
            raise InputError("--sweep-output is where a sweep writes. Add --sweep, or drop it.")
        has_folder = self.model is not None or self.reference is not None
        if not self.is_running:
            self._require_folder(self.model, "reference_version")
        elif has_folder or self.image or self.profile or self.sweep:
            raise InputError(
                f"{self.server} serves its own model, so drop any model folder, --reference, "
                "--image, --profile and --sweep. To compare two of its versions, use "
                "--reference-version."
            )
        elif self.inputs is None or not self.model_name:
            raise InputError("A running server needs --model-name and --inputs.")
