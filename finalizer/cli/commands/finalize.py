from __future__ import annotations

from typing import Annotated

import typer

import finalizer
from finalizer.base.units import parse_size
from finalizer.cli import common, replacements, rewriting
from finalizer.cli.check_printing import print_verify_report
from finalizer.cli.commands import compare
from finalizer.cli.commands.verify import Everything, Tolerance, parse_tolerances
from finalizer.cli.rewrite_printing import print_finalize_report
from finalizer.rewrite.options import TUNE_SECONDS

Tables = Annotated[
    str | None,
    typer.Option(
        metavar="float16|int8", help="Store look-up tables narrow. Needs --inputs and a threshold."
    ),
]
Products = Annotated[
    str | None,
    typer.Option(
        metavar="bfloat16",
        help="Run large products narrow, if that is faster here. Needs --inputs and a threshold.",
    ),
]
Tune = Annotated[
    bool, typer.Option("--tune", help="Time close alternatives on --inputs, and keep the fastest.")
]
TuneSeconds = Annotated[
    float, typer.Option(metavar="SECONDS", help="After this long, --tune begins no alternative.")
]


def finalize(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A SavedModel folder. It is never changed.")],
    destination: Annotated[str, typer.Argument(help="The folder to write. It must not exist yet.")],
    inputs: common.Inputs = None,
    exact: rewriting.Exact = False,
    force: rewriting.Force = None,
    forbid: rewriting.Forbid = None,
    max_growth: rewriting.MaxGrowth = None,
    settings: replacements.Settings = None,
    assets: replacements.Assets = None,
    checkpoints: replacements.From = None,
    maps: replacements.Map = None,
    allow_missing: replacements.AllowMissing = False,
    tables: Tables = None,
    products: Products = None,
    max_drift: compare.MaxDrift = None,
    min_cosine: compare.MinCosine = None,
    min_agreement: compare.MinAgreement = None,
    min_overlap: compare.MinOverlap = None,
    kind: compare.Kinds = None,
    tune: Tune = False,
    tune_seconds: TuneSeconds = TUNE_SECONDS,
    server: common.Server = "auto",
    images: common.Images = None,
    tolerance: Tolerance = None,
    no_verify: common.NoVerify = False,
    tags: common.Tags = None,
    imports: common.Imports = None,
    everything: Everything = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Cache a SavedModel's weights-only tensors, and check the result."""
    with common.command(verbose=verbose, as_json=as_json, imports=imports):
        limits = (max_drift, min_cosine, min_agreement, min_overlap)
        try:
            report = finalizer.finalize(
                source,
                destination,
                inputs,
                server=server,
                verify=not no_verify,
                tags=tags,
                exact=exact,
                force=force or (),
                forbid=forbid or (),
                max_growth_bytes=parse_size(max_growth),
                images=images,
                tolerances=parse_tolerances(tolerance),
                measure_latency=True,
                values=replacements.parse_values(settings),
                assets=replacements.parse_assets(assets),
                checkpoints=replacements.parse_sources(context.meta[replacements.WORDS]),
                allow_missing=allow_missing,
                tables=tables,
                products=products,
                within=compare.parse_thresholds(*limits, kinds=kind),
                tune=tune,
                tune_seconds=tune_seconds,
            )
        except finalizer.CheckError as error:
            checked = getattr(error.report, "check", None)
            if checked and checked.signatures and not as_json:
                print_verify_report(checked, everything)
            raise
        if as_json:
            typer.echo(report.to_json())
        else:
            print_finalize_report(report, everything)
