"""REST requests and TF Serving's answers: (path, body, status, JSON). Without a body it is a GET.

A body is a value to write as JSON, or the very bytes. Errors are compared by their status.
"""

from math import inf, nan

X, XS = [[1, 2, 3]], [[1, 2, 3], [0, 0, 1]]
FF = {"b64": "/w=="}


def predict(model, signature, status, answer=None, **body):
    return f"/v1/models/{model}:predict", {"signature_name": signature, **body}, status, answer


def same(dtype, values, answer=None):
    """Through an identity. An `answer` that is a number is the status of a refusal."""
    if isinstance(answer, int):
        return predict("identities", dtype, answer, inputs=values)
    outputs = values if answer is None else answer
    return predict("identities", dtype, 200, {"outputs": outputs}, inputs=values)


def raw(inputs, status, outputs=None, signature="float32", tail=b""):
    body = b'{"signature_name": "%s", "inputs": %s}%s' % (signature.encode(), inputs, tail)
    return "/v1/models/identities:predict", body, status, outputs and {"outputs": outputs}


def examples(action, signature, status, results=None, model="examples", **body):
    body = {"signature_name": signature, **body}
    return f"/v1/models/{model}:{action}", body, status, results and {"results": results}


def features(example, *texts, **body):
    """The floats, integers and strings that the model parsed. None of them: a refusal."""
    status, results = (200, [[[text, 0.0] for text in texts]]) if texts else (400, None)
    return examples(
        "classify", "features", status, results, "json_forms", examples=[example], **body
    )


def times(path, status, factor=None):
    return f"/v1/models/{path}", {"inputs": 1}, status, factor and {"outputs": factor}


def states(*versions):
    status = {"error_code": "OK", "error_message": ""}
    listed = [{"version": each, "state": "AVAILABLE", "status": status} for each in versions]
    return {"model_version_status": listed}


def metadata(version):
    def tensor(name):
        return {
            "dtype": "DT_FLOAT",
            "tensor_shape": {"dim": [], "unknown_rank": True},
            "name": name,
        }

    signature = {
        "inputs": {"x": tensor("Placeholder:0")},
        "outputs": {"y": tensor("mul:0")},
        "method_name": "tensorflow/serving/predict",
        "defaults": {},
    }
    return {
        "model_spec": {"name": "times", "signature_name": "", "version": version},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }


ROWS = {"predictions": [{"y": [16.0, 22.0], "z": 6.0}, {"y": [4.0, 5.0], "z": 1.0}]}
COLUMNS = {"outputs": {"y": [[16.0, 22.0], [4.0, 5.0]], "z": [6.0, 1.0]}}
EXAMPLE = {"x": [1.0, 2.0, 3.0]}

CASES = {
    # Row form
    "rows": ("/v1/models/module:predict", {"instances": XS}, 200, ROWS),
    "named rows": predict("module", "", 200, ROWS, instances=[{"x": row} for row in XS]),
    "one output": predict("module", "twice", 200, {"predictions": [[2.0, 4.0, 6.0]]}, instances=X),
    "two inputs": predict(
        "module", "pair", 200, {"predictions": [3.0]}, instances=[{"a": 1, "b": 2}]
    ),
    "unnamed rows for two": predict("module", "pair", 400, instances=[1]),
    "row lacks an input": predict("module", "pair", 400, instances=[{"a": 1, "b": 2}, {"a": 1}]),
    "row has another input": predict("module", "", 400, instances=[{"x": X[0], "q": 1}]),
    "named then unnamed": predict("module", "", 400, instances=[{"x": X[0]}, X[0]]),
    "unnamed then named": predict("module", "", 400, instances=[X[0], {"x": X[0]}]),
    "no rows": predict("module", "", 400, instances=[]),
    "rows are no list": predict("module", "", 400, instances={"x": X}),
    "ragged rows": predict("identities", "int32", 400, instances=[[1], [1, 2]]),
    "empty rows": predict(
        "identities", "int32", 200, {"predictions": [[], []]}, instances=[[], []]
    ),
    "scalar output in rows": predict("module", "total", 400, instances=X),
    "uneven outputs in rows": predict("json_forms", "uneven", 400, instances=[1, 2]),
    "no rows out": predict("json_forms", "none", 200, {"predictions": []}, instances=[[1, 2]]),
    # Column form
    "columns": predict("module", "", 200, COLUMNS, inputs=XS),
    "named columns": predict("module", "", 200, COLUMNS, inputs={"x": XS}),
    "unknown names": predict("module", "", 200, COLUMNS, inputs={"x": XS, "q": 1}, more=1),
    "scalar output": predict("module", "total", 200, {"outputs": 6.0}, inputs=X),
    "uneven outputs": predict(
        "json_forms", "uneven", 200, {"outputs": {"all": [1.0, 2.0], "first": [1.0]}}, inputs=[1, 2]
    ),
    "empty output": predict("json_forms", "none", 200, {"outputs": []}, inputs=[[1, 2]]),
    "unnamed column for two": predict("module", "pair", 400, inputs=[1]),
    "missing column": predict("module", "pair", 400, inputs={"a": [1]}),
    "defaults are not used": predict("defaults", "", 400, inputs={"x": 1}),
    "both forms": predict("module", "", 400, inputs=X, instances=X),
    "neither form": predict("module", "", 400),
    "signature without inputs": predict("module", "read", 400, inputs={}),
    "unknown signature": predict("module", "thrice", 400, inputs=X),
    "signature is no string": predict("module", 1, 400, inputs=X),
    "signature is null": predict("module", None, 400, inputs=X),
    "a kernel refuses": predict("module", "", 400, inputs=[[1, 2]]),
    "XLA is off": predict("module", "compiled", 500, inputs=X),
    # Values
    "float32 digits": same(
        "float32",
        [0.1, 1 / 3, 16777217, 2e-38, 3.4028235e38, -0.0, 9e6],
        [0.1, 0.333333343, 16777216.0, 2e-38, 3.40282347e38, -0.0, 9e6],
    ),
    "float32 overflow": same("float32", [1e39, 10**30], [inf, 1e30]),
    "float64": same("float64", [0.1, 1 / 3, 1e22]),
    "non-finite": same("float32", [nan, inf, -inf]),
    "other spellings": raw(b"[Inf, -Inf, -NaN]", 200, [inf, -inf, nan]),
    "spellings in strings": same("string", ["Inf", '"-NaN']),
    "too large for a double": raw(b"[1e400]", 400),
    "too many digits": same("float64", [10**400], 400),
    "int64": same("int64", [-(2**63), 2**63 - 1, 2**53 + 1]),
    "uint64": same("uint64", [0, 2**64 - 1]),
    "uint32": same("uint32", [2**32 - 1]),
    "int16": same("int16", [[-5], [7]]),
    "uint8 wraps": same("uint8", [300, -1], [44, 255]),
    "int32 overflow": same("int32", [2**31], 400),
    "int64 overflow": same("int64", [2**63], 400),
    "negative uint64": same("uint64", [-1], 400),
    "bool": same("bool", [True, False]),
    "1.0 is no integer": same("int32", [1.0], 400),
    "1 is no bool": same("bool", [1], 400),
    "true is no number": same("float32", [1, True], 400),
    "text is no number": same("float32", ["1"], 400),
    "null": same("float32", [None], 400),
    "scalar": same("float32", 1.5),
    "empty": same("float32", [[], []]),
    "ragged": same("float32", [[1], [1, 2]], 400),
    "list beside a number": same("float32", [1, [1]], 400),
    "number beside a list": same("float32", [[1], 1], 400),
    **{name: same(name, [1], 501) for name in ("float16", "bfloat16", "complex64", "uint16")},
    "float16 in rows": predict("identities", "float16", 400, instances=[1]),
    "float16 output": predict("json_forms", "half", 400, inputs=[1]),
    # Strings
    "text": same("string", ["é\N{GRINNING FACE}", 'a\0\n"', ""]),
    "b64": same("string", [{"b64": "YQ=="}, {"b64": "YQ"}, {"b64": "Y\nQ=="}, "b"], [*"aaab"]),
    "b64 scalar": same("string", {"b64": "YQ=="}, "a"),
    "b64 rows": predict(
        "identities", "string", 200, {"predictions": ["a"]}, instances=[{"b64": "YQ=="}]
    ),
    "bytes come out raw": same("string", [FF], ["\udcff"]),
    "bytes go in raw": raw(b'["\xff"]', 200, ["\udcff"], "string"),
    "half a surrogate pair": raw(rb'["\ud800"]', 400, signature="string"),
    "bad b64": same("string", [{"b64": "!"}], 400),
    "surplus padding": same("string", [{"b64": "YWJj="}], 400),
    "dots as padding": same("string", [{"b64": "YQ.."}], ["a"]),
    "web-safe b64": same("string", [{"b64": "_w=="}], 400),
    "b64 and more": same("string", [{"b64": "YQ==", "a": 1}], 400),
    "b64 is no number": same("float32", [FF], 400),
    "number is no string": same("string", [1], 400),
    "_bytes": predict("json_forms", "bytes", 200, {"outputs": [FF]}, inputs=[FF]),
    "_bytes in rows": predict(
        "json_forms",
        "both",
        200,
        {"predictions": [{"y": "a", "y_bytes": {"b64": "YQ=="}}]},
        instances=["a"],
    ),
    "_bytes of numbers": predict("json_forms", "number", 200, {"outputs": [1.0]}, inputs=[1]),
    # Bodies
    "empty body": ("/v1/models/module:predict", b"", 400, None),
    "not JSON": ("/v1/models/module:predict", b"{'inputs': 1}", 400, None),
    "not an object": ("/v1/models/module:predict", b"[1]", 400, None),
    "bad JSON for no model": ("/v1/models/nobody:predict", b"{", 400, None),
    "text after the object": raw(b"[1]", 200, [1.0], tail=b" and more"),
    # Classify and Regress
    "classify": examples(
        "classify", "classify", 200, [[["u", 16.0], ["v", 22.0]]], examples=[EXAMPLE]
    ),
    "scores alone": examples(
        "classify", "scores", 200, [[["", 16.0], ["", 22.0]]], examples=[EXAMPLE]
    ),
    "regress": examples(
        "regress", "regress", 200, [16.0, 0.4], examples=[EXAMPLE, {"x": [0.0, 0.0, 0.1]}]
    ),
    "regress NaN": examples("regress", "regress", 200, [nan], examples=[{"x": [nan, 0.0, 0.0]}]),
    "context": examples(
        "regress", "regress", 200, [16.0, 16.0], examples=[{}, {}], context=EXAMPLE
    ),
    "example over context": features({"i": 2}, "", "2", "c", context={"i": 1, "s": "c"}),
    "feature kinds": features(
        {"f": 1.5, "i": [1, True], "s": ["a", {"b64": "Yg=="}]}, "1.5", "1,1", "a,b"
    ),
    "empty feature": features({"f": [], "s": "a"}, "", "", "a"),
    "1 is no float feature": features({"f": [1]}),
    "mixed feature": features({"f": [1.5, 1]}),
    "nested feature": features({"i": [[1]]}),
    "null feature": features({"s": None}),
    "uint64 feature": features({"i": 2**63}),
    "example is no object": features([1]),
    "context is no object": features({}, context=None),
    "no examples": examples("classify", "classify", 400, examples=[]),
    "examples are missing": examples("regress", "regress", 400),
    "regress of two columns": examples("regress", "wide", 400, examples=[EXAMPLE]),
    "classify for predict": examples("classify", "", 400, examples=[EXAMPLE]),
    "classify for no model": examples("classify", "", 404, model="nobody", examples=[EXAMPLE]),
    # Paths
    "newest": times("times:predict", 200, 2.0),
    "by version": times("times/versions/1:predict", 200, 1.0),
    "by label": times("times/labels/stable:predict", 200, 1.0),
    "escaped name": times("a%2Fb%20c:predict", 200, 3.0),
    "capitals": times("times/VERSIONS/1:predict", 200, 1.0),
    "capital method": times("times:PREDICT", 400),
    "unknown model": times("nobody:predict", 404),
    "unknown version": times("times/versions/9:predict", 404),
    "unknown label": times("times/labels/new:predict", 400),
    "huge version": times(f"times/versions/{2**63}:predict", 400),
    "unknown method": times("times:explain", 400),
    "POST for status": times("times", 400),
    "query": times("times:predict?a=1", 400),
    "GET for predict": ("/v1/models/times:predict", None, 400, None),
    "no model's name": ("/v1/models", None, 400, None),
    "outside the API": ("/", None, 404, None),
    "status": ("/v1/models/times", None, 200, states("2", "1")),
    "status by version": ("/v1/models/times/versions/1", None, 200, states("1")),
    "status ignores a label": ("/v1/models/times/labels/stable", None, 200, states("2", "1")),
    "status of no model": ("/v1/models/nobody", None, 404, None),
    "status of no version": ("/v1/models/times/versions/9", None, 404, None),
    "metadata": ("/v1/models/times/metadata", None, 200, metadata("2")),
    "metadata by version": ("/v1/models/times/versions/1/metadata", None, 200, metadata("1")),
    "metadata by label": ("/v1/models/times/labels/stable/metadata", None, 200, metadata("1")),
    "metadata of no model": ("/v1/models/nobody/metadata", None, 404, None),
}
