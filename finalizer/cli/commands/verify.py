"""`finalizer verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from finalizer.base.errors import CheckError, InputError
from finalizer.check.report import VerifyReport
from finalizer.cli.check_printing import print_verify_report
from finalizer.cli.common import SERVER_HELP, Images, Imports, Inputs, Json, Tags, Verbose, command
from finalizer.cli.connection import (
    CertificateChain,
    Label,
    ModelName,
    PrivateKey,
    RootCertificates,
    ServerName,
    Timeout,
    Tls,
    Version,
    given_connection,
)

Reference = Annotated[
    str | None,
    typer.Option("--reference", metavar="SOURCE", help="The SavedModel whose answers are right."),
]
Tolerance = Annotated[
    list[str] | None,
    typer.Option(
        "--tolerance",
        metavar="[NAME=]VALUE",
        help="The relative error to allow: in all floats, or in one output or dtype. Repeatable.",
    ),
]
Batching = Annotated[
    bool,
    typer.Option("--batching", help="Also fail on what a server with --enable_batching rejects."),
]
Everything = Annotated[bool, typer.Option("--all", help="Show every output, note and name.")]


def verify(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="The SavedModel to check. Leave it out with --server HOST:PORT."),
    ] = None,
    reference: Reference = None,
    inputs: Inputs = None,
    server: Annotated[
        str,
        typer.Option(metavar="KIND", help=f"{SERVER_HELP} Or the HOST:PORT of a running server."),
    ] = "auto",
    images: Images = None,
    tolerance: Tolerance = None,
    batching: Batching = False,
    model_name: ModelName = None,
    version: Version = None,
    label: Label = None,
    timeout: Timeout = None,
    tls: Tls = False,
    root_certificates: RootCertificates = None,
    private_key: PrivateKey = None,
    certificate_chain: CertificateChain = None,
    server_name: ServerName = None,
    tags: Tags = None,
    imports: Imports = None,
    everything: Everything = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve a model and compare its answers with a reference's."""
    with (
        command(verbose=verbose, as_json=as_json, imports=imports),
        printing_failures(as_json, everything),
    ):
        from finalizer.release.verify import verify as run

        report = run(
            model,
            reference,
            inputs,
            server,
            tags=tags,
            images=images,
            tolerances=parse_tolerances(tolerance),
            batching=batching,
            model_name=model_name,
            **given_connection(context),
        )
        if as_json:
            typer.echo(report.to_json())
        else:
            print_verify_report(report, everything)


def parse_tolerances(options: list[str] | None) -> dict[str, float]:
    tolerances = {}
    for option in options or ():
        name, _, value = option.rpartition("=")
        try:
            tolerances[name or "*"] = float(value)
        except ValueError:
            raise InputError(
                f"--tolerance takes a number or NAME=NUMBER, such as scores=1e-4, not {option!r}."
            ) from None
    return tolerances


@contextlib.contextmanager
def printing_failures(as_json: bool, everything: bool = False) -> Iterator[None]:
    """Shows how far a failed check got, above its error."""
    try:
        yield
    except CheckError as error:
        if not as_json and isinstance(error.report, VerifyReport) and error.report.signatures:
            print_verify_report(error.report, everything)
        raise
