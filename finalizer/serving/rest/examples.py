"""tf.Examples to and from the JSON objects of Classify and Regress."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.serving.rest.tensors import NotCarriedError, from_lists
from finalizer.serving.rest.text import as_text_or_b64, shown

_DTYPES = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}


def read_example(features: Any, into: Any) -> None:
    """A feature is a float if it is written with a point or an exponent. Kinds do not mix."""
    if not isinstance(features, dict):
        raise InputError(f"An example must be a JSON object, not {shown(features)}.")
    for key, value in features.items():
        items = value if isinstance(value, list) else [value]
        items = [int(item) if isinstance(item, bool) else item for item in items]
        try:
            feature = into.features.feature[key]
            if len(kinds := set(map(_kind, items))) > 1:
                raise InputError("It mixes kinds of values. Write every float with a point.")
            for kind in kinds:
                getattr(feature, kind).value.extend(from_lists(items, _DTYPES[kind]).tolist())
        except (InputError, ValueError) as error:
            raise InputError(f"Cannot read the feature {shown(key)}. {error}") from None


def _kind(item: Any) -> str:
    if isinstance(item, list):
        raise InputError("Its values must be in one flat list.")
    if isinstance(item, int) and -(2**63) <= item < 2**64:
        return "int64_list"
    return "float_list" if isinstance(item, int | float) else "bytes_list"


def example_json(example: Any) -> dict[str, list[Any]]:
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() != size:
        raise NotCarriedError("an example with more than features, such as a SequenceExample")
    features = {}
    for key, feature in example.features.feature.items():
        values = list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []
        features[key] = list(map(as_text_or_b64, values)) if kind == "bytes_list" else values
    return features
