"""Rewrites a model and compares it with its source, without the product's own check."""

import uuid
from collections import Counter

import numpy as np
import tensorflow as tf

from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.pipeline import rewrite
from finalizer.storage.saved_model import open_saved_model

PRODUCTS = ("MatMul", "Einsum")


class Outcome:
    def __init__(self, source, request, *, compare=True, tolerance=2e-5, tags=None, **options):
        self.request, self.tolerance = request, tolerance
        self.source_folder = source
        self.folder = source.with_name(f"{source.name}-{uuid.uuid4().hex[:6]}")
        self.original = original = open_saved_model(source, tags)
        self.changes = rewrite(original, RewriteOptions(**options), str(self.folder))
        self.saved = open_saved_model(self.folder, tags)
        self.source, self.model = original.load(), self.saved.load()
        if compare:
            self.assert_same(request)

    def assert_same(self, request, signature="serving_default"):
        expected, actual = self.source.run(signature, request), self.model.run(signature, request)
        assert expected.keys() == actual.keys()
        for key, value in expected.items():
            assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape)
            if value.dtype.kind == "f":
                scale = np.abs(value[np.isfinite(value)]).max(initial=0)
                np.testing.assert_allclose(actual[key], value, rtol=0, atol=self.tolerance * scale)
            else:
                np.testing.assert_array_equal(actual[key], value)
        return actual

    def assert_same_error(self, request, signature="serving_default"):
        errors = []
        for model in (self.source, self.model):
            try:
                model.run(signature, request)
            except tf.errors.OpError as error:
                errors.append(error)
        assert len(errors) == 2
        assert type(errors[0]) is type(errors[1])
        return errors[1].message

    def executed(self, request=None, signature="serving_default"):
        """How often each op runs in one request, from a trace."""
        return Counter(op for _, op, _ in self.model.profile(signature, request or self.request))

    def count(self, *words, request=None):
        ops = self.executed(request)
        return sum(count for op, count in ops.items() if any(word in op for word in words))

    @property
    def products(self):
        return self.count(*PRODUCTS)

    @property
    def stored(self):
        """The shape of each tensor in the result's checkpoint."""
        if not (self.folder / "variables").exists():
            return {}
        return dict(tf.train.list_variables(str(self.folder / "variables" / "variables")))

    @property
    def rules(self):
        return [rewrite.rule for rewrite in self.changes.rewrites]

    def reasons(self, rule="cache"):
        return " | ".join(each.reason for each in self.changes.declined if each.rule == rule)
