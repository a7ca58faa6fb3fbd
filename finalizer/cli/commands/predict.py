"""`finalizer predict`: sends the requests in a file to a running server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from finalizer.base.errors import InputError
from finalizer.base.progress import track
from finalizer.check.options import InputsOption
from finalizer.cli.common import Call, command
from finalizer.release.options.connection import ChannelOptions

if TYPE_CHECKING:
    from finalizer.runtime.meta_graph import Signature
    from finalizer.runtime.session import Arrays
    from finalizer.serving.protocol.responses import Prediction


@command(InputsOption, ChannelOptions)
def predict(
    call: Call,
    address: Annotated[
        str,
        typer.Argument(
            metavar="HOST:PORT",
            help="The server's gRPC address, unix:PATH, or http://HOST:PORT for REST.",
        ),
    ],
    model_name: Annotated[str, typer.Argument(help="The model's name on that server.")],
    signature: Annotated[
        str | None,
        typer.Option(help="The signature to call. By default serving_default, or the only one."),
    ] = None,
    version: Annotated[
        int | None,
        typer.Option(
            "--version", "--model-version", help="The version to call. By default, the newest."
        ),
    ] = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Fetch only this output. Repeatable.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to allow each request.")] = 30.0,
    wait: Annotated[float, typer.Option(help="Seconds to wait for the model to load.")] = 0.0,
) -> None:
    """Send requests to a running server, and print its answers."""
    from finalizer.serving.client import Client
    from finalizer.serving.predict_report import Answer, PredictReport

    channel, inputs = call.given(ChannelOptions), call.given(InputsOption).get("inputs")
    with Client(address, model_name, version=version, timeout=timeout, **channel) as client:
        if wait:
            client.wait_until_ready(wait)
        name, requests = _requests(inputs, client.signatures(), signature)
        predictions = [
            client.predict(request, name, outputs=output)
            for request in track(requests, "Predicting")
        ]
    answers = list(map(Answer.of, predictions)) if call.as_json else []
    call.show(
        PredictReport(model_name, name, answers), lambda: _print(model_name, name, predictions)
    )


def _requests(
    path: str | None, signatures: dict[str, Signature], name: str | None
) -> tuple[str, list[Arrays]]:
    """One signature only: sending a request to all that it fits could change the model's state."""
    from finalizer.inputs.read import read_inputs

    if name is None:
        name = next(iter(signatures)) if len(signatures) == 1 else "serving_default"
    choose = f"Choose one of the model's signatures with --signature: {', '.join(signatures)}."
    if name not in signatures:
        raise InputError(f"There is no signature {name!r}. {choose}")
    if path is None:
        if set(keys := signatures[name].inputs) - set(signatures[name].definition.defaults):
            raise InputError(f"{name!r} takes {', '.join(keys)}. Give values with --inputs FILE.")
        return name, [{}]
    try:
        requests = read_inputs(path, {name: signatures[name]}).get(name)
    except InputError as error:
        if len(signatures) > 1 and "signature" in str(error):
            raise InputError(f"{error}\nThese requests go to {name!r}. {choose}") from error
        raise
    if not requests:
        raise InputError(f"{path} holds no request.")
    return name, requests


def _print(model_name: str, signature: str, predictions: list[Prediction]) -> None:
    import numpy as np

    for number, prediction in enumerate(predictions, 1):
        typer.echo(f"Request {number}: {model_name}, version {prediction.version}, {signature}")
        for key, value in prediction.items():
            dtype = "string" if value.dtype == object else value.dtype
            typer.echo(f"  {key}: {dtype} {list(value.shape)}")
            typer.echo("    " + np.array2string(value, max_line_width=100, prefix="    "))
