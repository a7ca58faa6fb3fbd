"""Sends recorded calls to a served model, and collects what came back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from finalizer.base.errors import RequestError
from finalizer.base.progress import track
from finalizer.check.answers import AnswerStore
from finalizer.check.compare.verdict import Outcome
from finalizer.check.reference.recording import Call
from finalizer.runtime.session import Arrays, SessionModel, error_text
from finalizer.serving.client import Client


def outcomes_of(
    calls: Sequence[Call], target: Callable[[Call], Client | SessionModel]
) -> list[Outcome]:
    """Each call goes to its `target`, in order."""
    store = AnswerStore()
    return [outcome_of(call, target(call), store) for call in tracked(calls)]


def tracked(calls: Sequence[Call]) -> Iterable[Call]:
    return track(calls, "Checking the served model")


def outcome_of(call: Call, target: Client | SessionModel, store: AnswerStore) -> Outcome:
    try:
        return Outcome(call, store.keep(_request(target, call)))
    except tf.errors.OpError as error:
        return Outcome(call, None, error_text(error))
    except RequestError as error:
        if error.code == "UNAVAILABLE":
            raise  # The server is gone, which is no answer of the model's.
        return Outcome(call, None, " ".join(str(error).split()))


def _request(client: Client | SessionModel, call: Call) -> Arrays:
    if isinstance(client, SessionModel):
        return client.run(call.signature, call.inputs)
    if call.method == "predict":
        return dict(client.predict(call.inputs, call.signature))
    examples, expected = list(call.inputs["inputs"]), call.expected or {}
    if call.method == "classify":
        answer = client.classify(examples, call.signature)
        return {key: answer[key] for key in expected}
    values = client.regress(examples, call.signature)
    is_column = "outputs" in expected and expected["outputs"].ndim == 2
    return {"outputs": values[:, None] if is_column else values}
