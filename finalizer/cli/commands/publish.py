"""`finalizer publish`."""

from __future__ import annotations

from typing import Annotated

import typer

from finalizer.base.errors import InputError
from finalizer.check.thresholds import Thresholds
from finalizer.cli.check_printing import print_verify_report
from finalizer.cli.commands import compare
from finalizer.cli.commands.verify import (
    Batching,
    Everything,
    Reference,
    Tolerance,
    parse_tolerances,
    printing_failures,
)
from finalizer.cli.common import (
    Images,
    Imports,
    Inputs,
    Json,
    NoVerify,
    Server,
    Tags,
    Verbose,
    command,
)


def publish(
    model: Annotated[str, typer.Argument(help="The SavedModel to publish. It is not changed.")],
    export_base: Annotated[
        str, typer.Argument(help="The folder of numbered versions that a server watches.")
    ],
    reference: Reference = None,
    inputs: Inputs = None,
    server: Server = "auto",
    images: Images = None,
    tolerance: Tolerance = None,
    batching: Batching = False,
    max_drift: compare.MaxDrift = None,
    min_cosine: compare.MinCosine = None,
    min_agreement: compare.MinAgreement = None,
    min_overlap: compare.MinOverlap = None,
    kind: compare.Kinds = None,
    keep: Annotated[
        int | None,
        typer.Option(metavar="N", help="Then delete all but the newest N that can load."),
    ] = None,
    no_warmup: Annotated[
        bool,
        typer.Option(
            "--no-warmup", help="Store no warmup requests for a server to replay at load."
        ),
    ] = False,
    real_warmup: Annotated[
        bool,
        typer.Option(
            "--real-warmup", help="Store some of --inputs for warmup, in place of generated ones."
        ),
    ] = False,
    no_verify: NoVerify = False,
    tags: Tags = None,
    imports: Imports = None,
    everything: Everything = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a model, and make it the next version that servers load.

    The thresholds of `compare` gate it against the newest version that can load.
    """
    with (
        command(verbose=verbose, as_json=as_json, imports=imports),
        printing_failures(as_json, everything),
        compare.printing_gate(as_json),
    ):
        from finalizer.check.options import CheckOptions
        from finalizer.release.publishing.publish import publish_and_report

        if real_warmup and no_warmup:
            raise InputError("--real-warmup and --no-warmup contradict each other. Drop one.")
        tolerances = parse_tolerances(tolerance)
        limits = (max_drift, min_cosine, min_agreement, min_overlap)
        gate = Thresholds(**compare.parse_thresholds(*limits, kinds=kind))
        report = publish_and_report(
            model,
            export_base,
            CheckOptions(inputs, server, images, tolerances, batching, for_serving=True, gate=gate),
            reference=reference,
            verify=not no_verify,
            keep=keep,
            tags=tags,
            warmup="real" if real_warmup else not no_warmup,
        )
        if as_json:
            typer.echo(report.to_json())
            return
        if report.check:
            print_verify_report(report.check, everything)
        if report.gate:
            compare.print_compare_report(report.gate)
        if report.warmup == "written" and real_warmup:
            typer.echo(f"The warmup file holds requests from {inputs}.")
        typer.echo(f"Published {report.version}{'' if report.check else ' without a check'}")
