"""Groups of options that several commands take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from finalizer.base.arguments import Accepted, whole_number
from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.check.options import CheckChoices, CheckOptions, ThresholdOptions
from finalizer.check.thresholds import Thresholds, require_check_for
from finalizer.rewrite.options import RewriteChoices

if TYPE_CHECKING:
    from finalizer.storage.saved_model import Tags

Warmup = bool | Literal["real"]
KEEP = "Then delete all but this many of the newest versions that can load. By default, keep all."


class TagsOption(Options):
    tags: Tags = option(
        "The tags of the MetaGraph to use, separated by commas. By default, serve.",
        default=None,
        in_python="A list works too.",
        metavar="A,B",
    )


class OptionalCheck(CheckChoices):
    verify: bool = option(
        "False skips the check.",
        default=True,
        switches={"--no-verify": (False, "Skip the check, which serves the model.")},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_options()  # They must be valid even if the check is off.

    @property
    def checks(self) -> CheckOptions | None:
        return self._check_options() if self.verify else None

    def _check_options(self) -> CheckOptions:
        return self.to(CheckOptions)


class BuildOptions(RewriteChoices, OptionalCheck):
    """To rewrite a model and check the result."""

    def __post_init__(self) -> None:
        super().__post_init__()
        known = ThresholdOptions.OPTIONS
        if unknown := [name for name in self.within or () if name not in known]:
            raise InputError(f"within has no key {unknown[0]!r}. Its keys are {', '.join(known)}.")
        has_thresholds = bool(Thresholds(**(self.within or {})))
        if has_thresholds and not self.is_lossy:
            raise InputError(
                "A threshold (within=) limits the accuracy that --tables, --products and --top-k "
                "may lose. Add one of them, or drop it."
            )
        lossy = self.lossy_option
        if self.is_lossy:
            self._require_requests(f"{lossy} measures its loss of accuracy on real requests")
        if self.is_lossy and not has_thresholds:
            raise InputError(
                f"{lossy} changes the answers, so say how far they may change: --max-drift, "
                "--min-cosine, --min-agreement or --min-overlap, or in Python "
                'within={"min_cosine": 0.999}.'
            )
        if self.tune:
            self._require_requests(f"{self.OPTIONS['tune']} times real requests")

    def _require_requests(self, why: str) -> None:
        if not self.verify:
            raise InputError(f"{why}, and checks what it keeps. Drop --no-verify (verify=False).")
        if self.inputs is None:
            raise InputError(f"{why}. Give them with --inputs FILE (inputs=).")


class VersionOptions(OptionalCheck, ThresholdOptions):
    """To add a version. The thresholds are a gate against the version in service."""

    warmup: Warmup = option(
        "True stores generated requests, in the shapes of `inputs`, as the version's warmup file. "
        '"real" stores some of `inputs` themselves. False stores none, as does skipping the check.',
        default=True,
        accepts=Accepted('True, False or "real"', lambda v: isinstance(v, bool) or v == "real"),
        switches={
            "--real-warmup": ("real", "Store some of `inputs` for warmup, not generated requests."),
            "--no-warmup": (False, "Store no warmup requests for a server to replay at load."),
        },
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_check_for(self.thresholds, self.verify)
        if self.warmup == "real" and (self.inputs is None or not self.verify):
            raise InputError(
                '--real-warmup (warmup="real") stores the requests that the check was given. '
                "Give them with --inputs FILE (inputs=), and leave the check on."
            )

    def _check_options(self) -> CheckOptions:
        return self.to(CheckOptions, for_serving=True, gate=self.thresholds)


class ExportOptions(BuildOptions, VersionOptions):
    """To rewrite, check and publish, as every exporter does."""

    exports_to_keep: int | None = option(KEEP, default=None, accepts=whole_number(1), flag=None)
