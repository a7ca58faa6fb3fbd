"""`verify`: a model in a folder or on a running server, against a reference."""

from __future__ import annotations

import tempfile

from finalizer.base.options import takes
from finalizer.check.options import CheckOptions
from finalizer.check.report import VerifyReport
from finalizer.check.run import Checker, check_running
from finalizer.release.options.commands import VerifyArguments
from finalizer.serving.client import Client
from finalizer.storage.write_errors import naming_a_full_disk


@takes(VerifyArguments)
def verify(given: VerifyArguments) -> VerifyReport:
    """Serves a model, and compares its answers with those of a reference.

    Returns:
        What was compared, on which runtime, and what the check did not reach.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        MismatchError: The answers or the signatures differ.
        CheckError: The check could not be made, or TF Serving would reject the model.
    """
    if given.is_running:
        assert given.model_name and given.reference is not None
        options = given.to(CheckOptions, server="auto")
        with Client(given.server, given.model_name, **given.connection) as client:
            return check_running(client, given.reference, options, given.tags)
    assert given.model is not None
    checker = Checker(given.reference, given.to(CheckOptions, for_serving=True), given.tags)
    with naming_a_full_disk(tempfile.gettempdir()):
        return checker.check(given.model).report
