"""Merges matrix products that follow or accompany each other, where one product is cheaper.

    (x @ A + a) @ B            =  x @ (A @ B) + a @ B
    x @ W + s * (x @ A) @ B    =  x @ (W + s * A @ B)

Each live tensor that is an affine function of one x gets a form, x @ kernel + bias. A form takes
the place of the nodes behind it as soon as that costs less.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.finite import Finiteness
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.tags import MAKES_NAN

_STEPS = ops.ADDS | {"Sub", "BiasAdd", "Mul", "RealDiv"}
_MAX_STEPS = 64  # Keeps the search linear in the size of the graph.


@dataclass(frozen=True)
class _Form:
    """x @ kernel + bias, as `nodes` compute it now. `products` are those among them."""

    first: Matmul
    kernel: Tensor
    bias: Tensor | None
    columns: int
    work: cost.Work
    nodes: tuple[Node, ...]
    products: tuple[Matmul, ...]


def _run(editor: Editor) -> None:
    if len(list(editor.workspace.live_nodes(MATMUL_SPELLINGS))) > 1:
        merger = _Merger(editor)
        for node in editor.workspace.live_nodes(MATMUL_SPELLINGS | _STEPS):
            merger.visit(node)


class _Merger:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._workspace, self._graph = editor, editor.workspace, editor.graph
        self._finite = Finiteness(editor.workspace)
        # For each tensor, its form from the latest product on, and then its longer forms.
        self._forms: dict[Tensor, list[_Form]] = {}

    def visit(self, node: Node) -> None:
        tensor = node.tensor
        if product := Matmul.match(self._workspace, node):
            tensor, forms = self._merge_if_cheaper(node, self._after_product(product))
        elif node.op in ops.ADDS | {"Sub"} and all(each in self._forms for each in node.inputs):
            tensor, forms = self._merge_if_cheaper(node, self._after_sum(node))
        else:
            forms = self._after_scale_or_shift(node) if node.op in _STEPS else []
        if forms := [form for form in forms if len(form.nodes) <= _MAX_STEPS]:
            self._forms[tensor] = forms if len(forms) <= 3 else [*forms[:2], forms[-1]]

    def _work(self, product: Matmul, columns: int) -> cost.Work:
        return cost.product_work(product.rows, columns, self._graph.dtype(product.kernel).size)

    def _after_product(self, product: Matmul) -> list[_Form]:
        node, build = product.node, self._editor.build(product.node)
        kernel = build.transpose(product.kernel) if product.is_transposed else product.kernel
        work = self._work(product, product.columns)
        forms = [_Form(product, kernel, None, product.columns, work, (node,), (product,))]
        for form in self._forms.get(product.x, []):
            bias = None
            if form.bias:
                row = build.op("MatMul", [build.reshape(form.bias, [1, -1]), kernel])
                bias = build.reshape(row, [-1], "bias")
            merged = build.op("MatMul", [form.kernel, kernel], "kernel")
            nodes, products = (*form.nodes, node), (*form.products, product)
            forms.append(
                _Form(form.first, merged, bias, product.columns, form.work + work, nodes, products)
            )
        return forms

    def _after_sum(self, node: Node) -> list[_Form]:
        build, forms = self._editor.build(node), []
        for left in self._forms[node.inputs[0]]:
            for right in self._forms[node.inputs[1]]:
                is_shared = not set(left.nodes).isdisjoint(right.nodes)
                if left.first.x != right.first.x or left.columns != right.columns or is_shared:
                    continue
                kernel = build.op(node.op, [left.kernel, right.kernel], "kernel")
                other = (
                    build.op("Neg", [right.bias]) if right.bias and node.op == "Sub" else right.bias
                )
                forms.append(
                    replace(
                        left,
                        kernel=kernel,
                        bias=build.add_if_any(left.bias, other),
                        work=left.work + right.work,
                        nodes=(*left.nodes, *right.nodes, node),
                        products=left.products + right.products,
                    )
                )
        return forms

    def _after_scale_or_shift(self, node: Node) -> list[_Form]:
        value, operand = node.inputs
        if operand in self._forms and node.op in ops.ADDS | {"Mul"}:
            value, operand = operand, value
        if value not in self._forms or not self._workspace.is_fixed(operand):
            return []
        shapes, columns = self._workspace.shapes, self._forms[value][0].columns
        shape = shapes.full(operand)
        if shape not in ((), (1,), (columns,)) or node.attr("data_format") == "NCHW":
            return []
        build, forms = self._editor.build(node), []
        for form in self._forms[value]:
            kernel, bias = form.kernel, form.bias
            if node.op in ("Mul", "RealDiv"):
                kernel = build.op(node.op, [kernel, operand], "kernel")
                bias = bias and build.op(node.op, [bias, operand], "bias")
            else:
                shift = build.broadcast(operand, [columns], "bias")
                bias = build.add_if_any(
                    bias, build.op("Neg", [shift]) if node.op == "Sub" else shift
                )
            forms.append(replace(form, kernel=kernel, bias=bias, nodes=(*form.nodes, node)))
        return forms

    def _merge_if_cheaper(self, node: Node, forms: list[_Form]) -> tuple[Tensor, list[_Form]]:
        chains = [form for form in forms if len(form.products) > 1]
        chains.sort(key=lambda form: self._work(form.first, form.columns).flops - form.work.flops)
        objections = [self._objection(form) for form in chains]
        best = objections.index(None) if None in objections else 0
        if chains and self._editor.accepts(node, objections[best]):
            return self._merge(node, chains[best], forms)
        return node.tensor, forms

    def _objection(self, form: _Form) -> str | None:
        workspace = self._workspace
        if not cost.merging_pays(form.work, self._work(form.first, form.columns)):
            return f"the factors are cheaper than one {form.first.rows}x{form.columns} product"
        for inner in form.nodes[:-1]:
            for user in self._graph.users(inner.name):
                if user not in form.nodes:
                    return f"{inner.label} is also used by {user.label}"
        sizes = {product.kernel: product.rows * product.columns for product in form.products}
        if reason := next(filter(None, map(workspace.why_kept_as_is, sizes)), None):
            return reason
        # By label, since each signature that runs a layer has its own copy of the nodes.
        labels = {inner.label for inner in form.nodes}
        freed = sum(
            size
            for kernel, size in sizes.items()
            if all(user.label in labels for user in workspace.live_users(kernel))
        )
        if form.first.rows * form.columns > freed:
            return "a kernel is shared, so the export would grow"
        return why_not_regrouped(self._graph.dtype(form.kernel))

    def _merge(self, node: Node, form: _Form, forms: list[_Form]) -> tuple[Tensor, list[_Form]]:
        editor, first, build = self._editor, form.first, self._editor.build(node)
        made = [first.with_operands(build, self._without_infinity(build, first.x), form.kernel)]
        if form.bias:
            add = "AddV2" if first.node.op == "Einsum" else "BiasAdd"  # It may give a mere vector.
            made.append(build.op(add, [made[0], form.bias]))
        for each in form.products:
            editor.require_no_exact_cancellation(node, each.kernel, [each.output_axis])
        detail = f"{len(form.products)} products became one of {first.rows}x{form.columns}"
        made.append(editor.replace(node, made[-1], detail, form.nodes)[node.tensor])
        nodes = tuple(self._graph[tensor] for tensor in dict.fromkeys(made))
        product = Matmul(nodes[0], first.x, form.kernel, False, first.rows, form.columns)
        work = self._work(first, form.columns)
        # Forms that began earlier are still true, and now cost less.
        longer = [
            replace(
                other,
                work=other.work + work - form.work,
                nodes=(*(each for each in other.nodes if each not in form.nodes), *nodes),
                products=(*(each for each in other.products if each not in form.products), product),
            )
            for other in forms
            if set(other.nodes) > set(form.nodes)
        ]
        return made[-1], [replace(form, work=work, nodes=nodes, products=(product,)), *longer]

    def _without_infinity(self, build: Builder, x: Tensor) -> Tensor:
        """NaN in its place. The factors make NaN of most infinities, and one matmul would not."""
        if not self._finite.doubts(x):
            return x
        result = build.op("AddV2", [x, build.op("Sub", [x, x], "zero_or_nan")], "finite_or_nan")
        self._graph[result].role = MAKES_NAN
        return result


PASS = Pass("matrix chain", Numerics.ROUNDING, _run, Stage.ALGEBRA + 20, needs_finite=True)
