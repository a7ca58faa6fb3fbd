"""The options of the commands that keep TF Serving's model config file."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from finalizer.base.arguments import Accepted, Names, as_names
from finalizer.base.errors import InputError
from finalizer.base.options import Options, option

if TYPE_CHECKING:
    from finalizer.storage.files import PathLike

STABLE, CANARY = "stable", "canary"
# A little more than the minute at which TF Serving's guide has the config file polled.
PAUSE_SECONDS, TIMEOUT_SECONDS = 65, 600


def _text(wording: str, pattern: str) -> Accepted:
    return Accepted(wording, lambda v: isinstance(v, str) and bool(re.fullmatch(pattern, v, re.A)))


_LABEL = _text("letters, digits and _, as a REST path needs", r"\w+")
_ADDRESS = _text("a server's HOST:PORT or http://HOST:PORT", r"\S+:\S+")
_SECONDS = Accepted(
    "a number of seconds, 0 or more", lambda v: type(v) in (int, float) and 0 <= v < math.inf
)


class ModelConfigOptions(Options):
    model_config: PathLike | None = option(
        "TF Serving's model config file, in which to keep this model's versions and labels.",
        default=None,
        metavar="FILE",
    )
    model_name: str | None = option(
        "The model's name in that file. By default, the one that is served from the base.",
        default=None,
        accepts=_text("a name without / or :", r"[^/:\s]+"),
        metavar="NAME",
    )
    wait_for: Names = option(
        "Servers that poll that file. A label moves once they have all loaded its version.",
        default=(),
        convert=as_names,
        metavar="ADDRESS",
        repeats=True,
    )
    wait: float | None = option(
        f"The time that servers get to load a version. By default at most {TIMEOUT_SECONDS} "
        f"seconds with `wait_for`, and otherwise a pause of {PAUSE_SECONDS}.",
        default=None,
        accepts=_SECONDS,
        metavar="SECONDS",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for address in self.wait_for or ():
            self.OPTIONS["wait_for"].require(_ADDRESS, address)
        for name in ("label", "model_name", "wait_for", "wait"):
            if self.model_config is None and getattr(self, name, None) not in (None, ()):
                raise InputError(
                    f"{self.OPTIONS[name]} needs TF Serving's model config file. "
                    "Give it with --model-config FILE (model_config=)."
                )


class LabelOptions(ModelConfigOptions):
    label: str | None = option(
        "Serve the new version under this label of `model_config`, such as canary or stable.",
        default=None,
        accepts=_LABEL,
        metavar="NAME",
    )


class _Base(Options):
    export_base: PathLike = option(
        "The folder that holds the versions.", kw_only=False, flag="EXPORT_BASE"
    )


class PromoteArguments(LabelOptions, _Base):
    model_config: PathLike = option(kw_only=False)
    label: str | None = option(
        f"The label whose version becomes stable. By default, {CANARY}.", default=None
    )
    version: int | None = option(
        "The version that becomes stable, in place of a label's.", default=None, metavar="N"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label is not None and self.version is not None:
            raise InputError("Give a version or a label, not both.")


class RollbackArguments(ModelConfigOptions, _Base):
    to: int | None = option(  # type: ignore[assignment]
        "The version to go back to. By default, the previous model.",
        default=None,
        kw_only=False,
        in_python="That passes over those that a rollback left behind, and those that cannot load.",
        metavar="N",
    )
