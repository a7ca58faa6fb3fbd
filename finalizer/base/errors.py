"""Every error that the library raises on purpose. A message names the cause and the fix."""

from __future__ import annotations

from finalizer.base.reports import Report


class FinalizerError(Exception):
    """The base of every error that the library raises on purpose."""

    exit_status = 1

    def __init__(self, message: str, *, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report
        # Where `report` is one step's, the fields of the whole command's that are known.
        self.progress: dict[str, object] = {}


class InputError(FinalizerError):
    """An argument, file or model cannot be used as given."""

    exit_status = 2


class CheckError(FinalizerError):
    """The check failed or could not be made. `report` holds what it found, if it got that far.

    `blames_model` is true if the model failed where its reference did not: it did not load,
    refused a request or answered wrongly. It is false if no check could be made of any model.
    """

    def __init__(
        self, message: str, *, report: Report | None = None, blames_model: bool = False
    ) -> None:
        super().__init__(message, report=report)
        self.blames_model = blames_model


class MismatchError(CheckError):
    """The served answers differ from the reference's, or a request failed only on the server."""

    def __init__(self, message: str, *, report: Report | None = None) -> None:
        super().__init__(message, report=report, blames_model=True)


class RequestError(FinalizerError):
    """A server refused a request. `code` is the gRPC status name, such as "NOT_FOUND"."""

    def __init__(self, message: str, *, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code
