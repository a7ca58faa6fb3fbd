"""What a user can ask of a check. The command line reads this before it imports TensorFlow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from finalizer.base.arguments import Names, as_names
from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.check.thresholds import EVERY_OUTPUT, KINDS, Limit, Thresholds

if TYPE_CHECKING:
    from collections.abc import Mapping

    from finalizer.check.tolerances import Tolerances


def _parse_numbers(texts: list[str], flag: str) -> dict[str, float]:
    numbers = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        try:
            numbers[name or EVERY_OUTPUT] = float(value)
        except ValueError:
            raise InputError(
                f"{flag} takes a number or OUTPUT=NUMBER, such as scores=0.01, not {text!r}."
            ) from None
    return numbers


def _by_output(help: str, metavar: str = "[OUTPUT=]VALUE", **details: Any) -> Any:
    details |= {"metavar": metavar, "repeats": True, "parse": _parse_numbers}
    return option(help, default=None, in_python="A number, or a dict of them by name.", **details)


class InputsOption(Options):
    inputs: Any = option(
        "Requests for the model, in a .npz, .npy, JSON, CSV, Parquet or TFRecord file.",
        default=None,
        in_python="Or a dict of arrays, a list of such dicts, a DataFrame or a tf.data.Dataset, "
        "or any of those by signature name. Where requests are needed and none are given, they "
        "are generated.",
        metavar="FILE",
    )


class ServerOption(Options):
    server: str = option(
        "What serves the model: container (TF Serving's image), binary (tensorflow_model_server), "
        "embedded (finalizer's own server), or auto (the first of these that is present).",
        default="auto",
        metavar="KIND",
    )


class CheckChoices(ServerOption, InputsOption):
    """Those of every command that checks a model."""

    images: Names = option(
        "Container images to check on, in place of the default one.",
        default=(),
        convert=as_names,
        flag="--image",
        metavar="NAME",
        repeats=True,
    )
    tolerances: Tolerances = _by_output(
        "The relative error to allow, in place of the one that the check derives: in all float "
        "outputs, or in one output or dtype.",
        "[NAME=]VALUE",
        flag="--tolerance",
    )


class BatchingOption(Options):
    batching: bool = option(
        "Also fail if TF Serving could not serve the model with --enable_batching.", default=False
    )


class LatencyOption(Options):
    measure_latency: bool = option(
        "Also time the source and the result, for the report.", default=False, flag=None
    )


class ThresholdOptions(Options):
    max_drift: Limit = _by_output("Threshold: the largest mean relative change of float outputs.")
    min_cosine: Limit = _by_output("Threshold: the smallest mean cosine similarity of embeddings.")
    min_agreement: Limit = _by_output("Threshold: the smallest share of labels that stay the same.")
    min_overlap: Limit = _by_output("Threshold: the smallest mean share of top-k ids that stay.")
    kinds: Mapping[str, str] | None = option(
        f"What an output holds, which decides the thresholds that apply to it: {', '.join(KINDS)}. "
        "By default it is guessed.",
        default=None,
        in_python="A dict by output name.",
        flag="--kind",
        metavar="OUTPUT=KIND",
        repeats=True,
        parse=lambda texts, _: dict(each.rpartition("=")[::2] for each in texts),
    )

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(**self.given(ThresholdOptions))


class CheckOptions(CheckChoices, BatchingOption, LatencyOption):
    """What depends on the model's signatures is validated once they are known.

    What TF Serving would reject is always flagged, and with `for_serving` it fails the check.
    """

    for_serving: bool = False
    gate: Thresholds = Thresholds()  # Against the newest version.

    def __post_init__(self) -> None:
        from finalizer.check.tolerances import named_tolerances
        from finalizer.serving.servers import check_server_choice

        super().__post_init__()
        check_server_choice(self.server, self.images)
        named_tolerances(self.tolerances)
