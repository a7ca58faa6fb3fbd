"""Checks the replacements that a user asks for, and writes the source with them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.mapping.catalog import entries_of
from finalizer.mapping.rules import LoadPlan, Rule, Sources, make_plan, parse_rules
from finalizer.mapping.values import fit_values, refuse_new_nan
from finalizer.release.refresh import donors, writing
from finalizer.release.refresh.agreement import refuse_other_lengths, refuse_other_orders
from finalizer.release.refresh.assets import Assets
from finalizer.release.refresh.change import Change, Conflict
from finalizer.release.refresh.evaluation import Evaluator
from finalizer.release.refresh.fixed_sizes import refuse_fixed_ids, refuse_fixed_shapes
from finalizer.release.refresh.id_spaces.catalogue import Catalogue, catalogue_of
from finalizer.release.refresh.probing import refuse_wrong_rows
from finalizer.release.refresh.resizing import Resizing
from finalizer.rewrite.load import Model
from finalizer.runtime.meta_graph import is_finalized
from finalizer.runtime.session import Arrays, error_text
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.files import PathLike, staging_folder
from finalizer.storage.saved_model import SavedModel, open_saved_model
from finalizer.storage.versioning.versions import plain_export_of

_MOST_NAMES = 3


@dataclass(frozen=True)
class Replaced:
    """A "variable" or an "asset" of the source, and where its new content came from.

    `before` and `after` are a variable's shapes, or a vocabulary's number of lines.
    """

    kind: str
    name: str
    origin: str
    before: tuple[int, ...] | None
    after: tuple[int, ...] | None


@dataclass(frozen=True)
class Refreshed:
    model: SavedModel
    replaced: list[Replaced]
    notes: list[str]


@dataclass
class Refresh:
    """What to replace, as `finalize` takes it. False if that is nothing."""

    values: Mapping[str, Any] | None = None
    assets: Mapping[str, PathLike] | None = None
    checkpoints: Sources | None = None
    allow_missing: bool = False
    _rules: list[Rule] = field(init=False)

    def __post_init__(self) -> None:
        for option, given in {"values": self.values, "assets": self.assets}.items():
            if not isinstance(given, Mapping | None):
                raise InputError(f"{option} must be a dict by name, not a {type(given).__name__}.")
        rules = parse_rules(
            {} if self.checkpoints is None else self.checkpoints,
            include_optimizer=False,
            allow_missing=self.allow_missing,
        )
        # A finalized version has dropped the variables that its cached tensors replace.
        self._rules = [
            replace(rule, checkpoint=plain_export_of(rule.checkpoint) or rule.checkpoint)
            for rule in rules
        ]

    def __bool__(self) -> bool:
        return bool(self.values or self.assets or self._rules)

    def write(self, source: SavedModel, folder: str) -> Refreshed:
        """Into the new local `folder`."""
        log.info("Replacing weights and files")
        try:
            with catalogue_of(source) as catalogue:
                return self._write(catalogue, folder)
        except tf.errors.OpError as error:
            raise InputError(
                f"Cannot run {source.folder} to check the replacements: {error_text(error)} "
                "Export the model again."
            ) from error

    def _write(self, catalogue: Catalogue, folder: str) -> Refreshed:
        model, source, known = catalogue.model, catalogue.model.source, Assets(catalogue)
        old = CheckpointReader(model.prefix) if model.variables or model.restored else None
        plan, given, variables = self._plan_variables(model, old)
        assets = known.read(self.assets or {})
        origins = dict.fromkeys([*given, *assets], "")
        chosen = set(origins)
        origins |= {key: load.checkpoint for key, load in plan.loads.items()}
        brought = donors.vocabularies_for(catalogue, plan.loads, origins)
        for each in brought:
            is_new = not donors.same_entries(each.entries, each.member.entries(catalogue.evaluator))
            if is_new and each.member.sources.isdisjoint(origins):
                new = known.holding(each.member, each.entries, each.folder, each.file)
                assets |= new
                origins |= dict.fromkeys(new, each.checkpoint)
        replaced = list(variables.values())
        for name, asset in assets.items():
            lines = [(count,) for count in asset.lines] if asset.lines else [None, None]
            replaced.append(Replaced("asset", name, asset.origin, *lines))
        shapes = {key: v.after for key, v in variables.items() if v.after and v.after != v.before}
        try:
            resizing = Resizing(model, shapes, assets, known.vocabularies)
            if resizing.resized:
                refuse_fixed_shapes(resizing.resized)
            written = writing.write_graph_and_assets(source, resizing.meta_graph(), assets, folder)
            if old:
                writing.write_variables(old, plan, given, folder)
            writing.require_loading(written)
            with contextlib.closing(Evaluator(model, resizing.graph, folder)) as after:
                _require_agreement(Change(catalogue, after, origins), brought, chosen)
        except Conflict as error:
            raise InputError(f"Cannot {_summary(replaced)}: {error}") from error
        kept = [f"Kept {key}: {why}." for key, why in plan.left_alone.items() if key not in given]
        has_shrunk = any((each.after or ()) < (each.before or ()) for each in replaced)
        dropped = writing.drop_stale_warmup(written) if has_shrunk else []
        return Refreshed(written, replaced, resizing.notes + dropped + kept)

    def _plan_variables(
        self, model: Model, old: CheckpointReader | None
    ) -> tuple[LoadPlan, Arrays, dict[str, Replaced]]:
        """Only what the served model reads can be replaced: anything else would change nothing."""
        used = model.graph.ancestors(model.graph.anchors)
        keys = {
            each.key for name, each in (model.variables | model.restored).items() if name in used
        }
        entries = entries_of(old) if old else []
        targets = {entry.key: entry for entry in entries if entry.key in keys}
        unread = [entry for entry in entries if entry.key not in keys]
        plan = make_plan(self._rules, list(targets.values()), may_resize=True, unread=unread)
        given = fit_values(
            self.values or {}, list(targets.values()), plan, may_resize=True, unread=unread
        )
        plan.raise_problems()
        if old:
            refuse_new_nan(plan, old)
        new = {key: ("the given value", value.shape) for key, value in given.items()}
        new |= {k: (f"{v.source} in {v.checkpoint}", v.shape) for k, v in plan.loads.items()}
        replaced = {
            key: Replaced("variable", targets[key].name, origin, targets[key].shape, shape)
            for key, (origin, shape) in new.items()
        }
        return plan, given, replaced


@contextlib.contextmanager
def refreshed(source: SavedModel, refresh: Refresh, parent: str, label: str) -> Iterator[Refreshed]:
    """`source` itself if nothing is to be replaced, or else a temporary copy inside `parent`."""
    if not refresh:
        yield Refreshed(source, [], [])
        return
    plain = _plain_export(source)
    with staging_folder(parent, label) as staging:
        new = refresh.write(plain, os.path.join(staging, "source"))
        if plain is not source:
            new.notes.append(f"Refreshed from the version's plain export, {plain.folder}.")
        yield new


def _plain_export(source: SavedModel) -> SavedModel:
    if not is_finalized(source.meta_graph):
        return source
    if kept := plain_export_of(source.folder):
        plain = open_saved_model(kept, list(source.meta_graph.meta_info_def.tags))
        if not is_finalized(plain.meta_graph):
            return plain
    raise InputError(
        f"{source.folder} is finalized already: its cached tensors were computed from the old "
        "weights and files, and would go stale. Refresh the plain export that it was made from, "
        "or a version that an exporter published, in its own base folder."
    )


def _require_agreement(change: Change, brought: list[donors.Brought], chosen: set[str]) -> None:
    """`chosen` are the replacements that the user gave one by one."""
    for each in brought:
        donors.refuse_other_words(change, each, not each.member.sources.isdisjoint(chosen))
    spaces = [s for s in change.catalogue.spaces if any(map(change.is_replaced, s.members))]
    for refuse in (refuse_other_lengths, refuse_fixed_ids, refuse_other_orders, refuse_wrong_rows):
        for space in spaces:
            refuse(change, space)


def _summary(replaced: list[Replaced]) -> str:
    changes = [
        f"{each.name} from {old} to {new} {'lines' if each.kind == 'asset' else 'rows'}"
        for each in replaced
        for old, new in zip(each.before or (), each.after or (), strict=True)
        if old != new
    ]
    names = changes or [each.name for each in replaced]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"{'change' if changes else 'replace'} {' and '.join(names[:_MOST_NAMES])}{more}"
