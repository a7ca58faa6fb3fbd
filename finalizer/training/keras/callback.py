"""`FinalizeCallback`: `export_model` when `fit` ends."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from finalizer.base.errors import CheckError, InputError
from finalizer.base.options import init_takes
from finalizer.training.keras import internals
from finalizer.training.keras.arguments import CallbackArguments
from finalizer.training.keras.export import ModelExport
from finalizer.training.keras.parts import plain
from finalizer.training.keras.requirements import check_backend

_Callback, _CallbackList = tf.keras.callbacks.Callback, tf.keras.callbacks.CallbackList
_OR_AFTERWARDS = "call finalizer.export_model after fit returns"


class FinalizeCallback(internals.Callback):
    """Runs `export_model` on the weights that `fit` leaves.

    Wherever it stands among the callbacks, it runs after all of them. Once `fit` has returned,
    `export_path` is the version folder and `checkpoint_path` the final checkpoint.

    Raises:
        InputError: An argument cannot be used. What depends on the model or on this machine is
            raised when training begins.
        CheckError: From `fit`: the named server is absent, training diverged, or the check failed.
    """

    @init_takes(CallbackArguments)
    def __init__(self, given: CallbackArguments) -> None:
        """Refuses bad arguments now, before any training."""
        super().__init__()
        check_backend()
        self._export = ModelExport(given)
        self._batch_spec: Any = None
        self._awaits_first_batch = False
        self.export_path: str | None = None
        self.checkpoint_path: str | None = None

    def on_train_begin(self, logs: object = None) -> None:
        self.export_path = self.checkpoint_path = None
        _refuse_custom_fit(self.model)
        for callbacks, member in self._lists_around():
            # A new list, since Keras is in the middle of the old one.
            others = [each for each in callbacks.callbacks if each is not member]
            callbacks.callbacks = [*others, member]
        self._batch_spec = internals.spec_of_fit_inputs()
        self._awaits_first_batch = not self.model.built
        if self._awaits_first_batch:
            self._export.check_surroundings()
        else:
            self._export.rehearse(self.model, self._batch_spec)

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self._awaits_first_batch and self.model.built:
            self._awaits_first_batch = False
            self._export.rehearse(self.model, self._batch_spec)

    def on_train_end(self, logs: object = None) -> None:
        self._refuse_later_callbacks()
        export, diverged = self._export, _diverged_weight(self.model)
        # First, so that no failure of the export can lose the training.
        export.checkpoint(self.model, has_failed=diverged is not None)
        try:
            with export.naming_the_checkpoint():
                if diverged is not None:
                    raise CheckError(
                        f"Training diverged: {diverged} holds NaN, so nothing was exported. "
                        "Lower the learning rate, or look for NaN in the data."
                    )
                with export.plain_export(self.model, self._batch_spec) as source:
                    self.export_path = export.publish(source, self.model)
        finally:
            self.checkpoint_path = export.checkpoint_path

    def _lists_around(self) -> list[tuple[Any, Any]]:
        """Each callback list that is calling this one, with its member that leads here."""
        found, member = [], self
        for caller in internals.callers_below_fit():
            if caller is member or not isinstance(caller, _Callback | _CallbackList):
                continue
            if (
                not isinstance(caller, _CallbackList)
                or type(caller).on_train_end is not _CallbackList.on_train_end
                or not any(each is member for each in caller.callbacks)
            ):
                raise InputError(
                    f"FinalizeCallback is called through {type(caller).__name__}, so it cannot "
                    "make sure that it sees the final weights. Put it in fit's own list, as in "
                    f"callbacks=[..., FinalizeCallback(...)], or {_OR_AFTERWARDS}."
                )
            found.append((caller, member))
            member = caller
        return found

    def _refuse_later_callbacks(self) -> None:
        """Another callback may have changed the list during training."""
        for callbacks, member in self._lists_around():
            position = [id(each) for each in callbacks.callbacks].index(id(member))
            if later := [c for c in callbacks.callbacks[position + 1 :] if _acts_at_the_end(c)]:
                self._export.checkpoint(self.model)
                self.checkpoint_path = self._export.checkpoint_path
                with self._export.naming_the_checkpoint():
                    raise InputError(
                        f"{type(later[0]).__name__} was put after FinalizeCallback during "
                        "training, and may still change the weights, so nothing was exported. "
                        f"Give it to fit from the start, or {_OR_AFTERWARDS}."
                    )


def _acts_at_the_end(callback: Any) -> bool:
    if isinstance(callback, _CallbackList):
        return any(map(_acts_at_the_end, callback.callbacks))
    method = getattr(callback.on_train_end, "__func__", None)
    return method not in (_Callback.on_train_end, FinalizeCallback.on_train_end)


def _refuse_custom_fit(model: Any) -> None:
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if "fit" in vars(kind) and package not in ("keras", "tf_keras", "keras_hub", "keras_nlp"):
            raise InputError(
                f"{kind.__name__} has a fit of its own, which may change the weights after the "
                f"last callback has run. Leave FinalizeCallback out, and {_OR_AFTERWARDS}."
            )


def _diverged_weight(model: Any) -> str | None:
    for weight in model.trainable_weights:
        values = tf.convert_to_tensor(plain(weight))
        if values.dtype.is_floating and tf.reduce_any(tf.math.is_nan(values)):
            return str(getattr(weight, "path", weight.name))
    return None
