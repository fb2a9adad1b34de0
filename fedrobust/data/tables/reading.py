"""Reads a table as a federation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import reading, require_choice
from fedrobust._util.indices import Indices
from fedrobust._util.terminal import notices
from fedrobust.data.columns import group_by_user, groups_of_users, numbered_groups, numbered_splits
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION, LABEL_TYPES, TASKS
from fedrobust.data.schema import Schema
from fedrobust.data.tables.delimited import Cells
from fedrobust.data.tables.encoding import describe_column, encode
from fedrobust.data.tables.folders import Part
from fedrobust.data.tables.formats import read_cells
from fedrobust.data.tables.identifiers import Keys, is_named_as_code, is_unnamed
from fedrobust.data.tables.joining import joined
from fedrobust.data.tables.names import listed, position_of
from fedrobust.data.tables.records import cells_in_memory
from fedrobust.data.tables.split_column import find_split, read_split, split_columns
from fedrobust.data.tables.summaries import label_columns, summary_rows
from fedrobust.data.tables.targets import read_targets
from fedrobust.data.tables.values import Values, decimal_mark
from fedrobust.errors import InputError


@dataclass(frozen=True)
class Layout:
    """What a user says about a table. Columns are names, or positions counted from 1.

    A `literal` reading is that of format 1: it keeps identifiers, splits and summary rows.
    """

    user_column: str | int | None = None
    target: str | int | list[str | int] | None = None
    task: str | None = None
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    sensitive: str | int | None = None
    decimal: str | None = None
    keep: Sequence[str | int] = ()
    encoding: str | None = None
    sheet: str | int | None = None
    split_column: str | int | None = None
    group_column: str | int | None = None
    literal: bool = False

    def __post_init__(self) -> None:
        if self.task:
            require_choice("task", self.task, TASKS)
        if self.decimal:
            require_choice("decimal", self.decimal, (".", ","))

    @property
    def targets(self) -> list[str | int]:
        if self.target is None:
            return []
        return self.target if isinstance(self.target, list) else [self.target]


def read_table(
    parts: Sequence[Part], name: str, layout: Layout, header: Sequence[str] = ()
) -> Federation:
    """Read files with the same columns. Without a user column, each site is a user."""
    wanted = [str(it).strip() for it in (layout.user_column, *layout.targets) if it is not None]
    paths, tables = [part.path for part in parts], []
    for path in paths:
        with reading(path):
            tables.append(read_cells(path, wanted, header, layout.encoding, layout.sheet))
    cells = joined(tables, paths, [str(column) for column in layout.ignore])
    sizes = np.array([len(table.columns[0]) for table in tables])
    with reading(paths[0] if len(paths) == 1 else f"the tables of {name}, taken in turn"):
        return _federation(cells, name, layout, parts, sizes)


def read_frame(frame: Any, name: str, layout: Layout) -> Federation:
    """Read a table that is in memory."""
    with reading("the table"):
        cells = cells_in_memory(frame)
        return _federation(cells, name, layout, [Part(Path())], np.array([len(cells.columns[0])]))


class _Roles(NamedTuple):
    """Columns by position."""

    user: int | None
    targets: list[int]
    sensitive: int | None
    split: int | None
    group: int | None
    inputs: list[int]
    categorical: set[int]
    kept: set[int]
    ignored: set[int]


def _roles(names: list[str], layout: Layout) -> _Roles:
    def positions(columns: Sequence[str | int]) -> set[int]:
        return {position_of(it, names) for it in columns}

    given = layout.user_column, layout.sensitive, layout.split_column, layout.group_column
    user, sensitive, split, group = (None if it is None else position_of(it, names) for it in given)
    targets = list(dict.fromkeys(position_of(it, names) for it in layout.targets))
    if not targets:
        raise InputError(f"say what to predict with --target; its columns are: {listed(names)}")
    if user is not None and user in targets:
        raise InputError(f"column {names[user]!r} cannot be both the user and the target")
    if split is not None and split in (user, sensitive, group, *targets):
        raise InputError(f"column {names[split]!r} cannot be the split and have another role too")
    kept, ignored = positions(layout.keep), positions(layout.ignore)
    left_out = {user, sensitive, split, *targets} | ignored
    if both := kept & left_out:
        raise InputError(f"column {names[min(both)]!r} is in --keep, but cannot be an input too")
    left_out |= {group} - kept
    inputs = [
        position_of(name, names)  # which refuses a name that two columns have
        for index, name in enumerate(names)
        if index not in left_out and (index in kept or not is_unnamed(name))
    ]
    if not inputs:
        raise InputError("it has no columns besides the user and the target")
    categorical = positions(layout.categorical)
    return _Roles(
        user, targets, sensitive, split, group, inputs, categorical, kept | categorical, ignored
    )


def _federation(
    cells: Cells, name: str, layout: Layout, parts: Sequence[Part], sizes: Indices
) -> Federation:
    """`sizes` has the number of rows that came from each part."""
    roles = _roles(cells.names, layout)
    table, usable = _usable_rows(cells, roles, sizes.cumsum(), layout.literal)
    targets = [table[at] for at in roles.targets]
    files = np.repeat(np.arange(len(parts)), sizes)[usable]
    mark = layout.decimal or decimal_mark(
        [*(table[at] for at in roles.inputs), *targets], cells.separator
    )
    coded = set() if layout.literal else _coded(table, roles)
    is_coded = len(targets) == 1 and roles.targets[0] in roles.categorical | coded
    task = layout.task or (CLASSIFICATION if is_coded else None)
    task, labels, classes, target_roles = read_targets(targets, mark, task)

    if roles.user is None:
        ids, places = np.unique([part.site or name for part in parts], return_inverse=True)
        owners = places[files]
    else:
        ids, owners = _owners(table[roles.user])
    labelled = np.flatnonzero(~np.isnan(labels).reshape(len(labels), -1).any(axis=1))
    present, offsets, order = group_by_user(owners[labelled])
    rows, groups, splits = labelled[order], None, None
    if roles.sensitive is not None:
        attribute = table[roles.sensitive]
        groups = numbered_groups(np.array(attribute.words)[attribute.codes[rows]], len(rows))

    split_names = np.array([part.split for part in parts], str)[files] if parts[0].split else None
    judged = {at: table[at] for at in roles.inputs if at not in roles.kept and not layout.literal}
    reasons = _key_reasons(judged, Keys(owners, mark))
    if roles.split is not None:
        split_names = read_split(table[roles.split])
        reasons |= dict.fromkeys(split_columns(judged), "left out, as a split (--keep uses it)")
    elif own_split := find_split(judged):
        position, split_names = own_split
        reasons[position] = "the data's own split (--keep makes it an input)"
    if split_names is not None:
        splits = numbered_splits(split_names[rows], len(rows))

    inputs = {at: table[at] for at in roles.inputs if at not in reasons}
    if not inputs:
        raise InputError(
            "its only inputs are identifiers, row numbers or a split "
            f"({listed([table[at].name for at in reasons])}); to use one, name it in --keep"
        )
    categorical = roles.categorical | coded
    columns = tuple(describe_column(it, mark, at in categorical) for at, it in inputs.items())
    header = () if cells.has_header else tuple(cells.names)
    others = _others(cells.names, roles, reasons, target_roles)
    schema = Schema(columns, classes, header, mark, others, layout.encoding)
    features = encode(columns, list(inputs.values()), mark, rows)

    if roles.user is not None or len(ids) > 1:
        origin = "the files" if roles.user is None else f"column {cells.names[roles.user]}"
        if len(targets) == 1:
            examples = ", ".join(map(str, classes[:3])) or "amounts"
            goal = f"target from column {targets[0].name} ({examples})"
        else:
            goal = f"targets from columns {listed([it.name for it in targets])} ({task})"
        named = ", ".join(ids[present][:3]) + (", ..." if len(present) > 3 else "")
        notices.print(f"Users from {origin} ({named}); {goal}")
    if left_out := len(labels) - len(rows):
        notices.print(f"Left out {left_out:,} rows whose target is not a number", style="yellow")
    typed: NDArray[Any] = labels[rows].astype(LABEL_TYPES[task])
    data = Federation(features, typed, ids[present], offsets, name, schema, groups, splits)
    if roles.group is not None:
        column = table[roles.group]
        by_row = np.array(column.words)[column.codes[rows]]
        data = replace(data, user_groups=groups_of_users(by_row, data.users, offsets))
    return replace(data, given_rows=np.flatnonzero(usable)[rows])


def _usable_rows(
    cells: Cells, roles: _Roles, ends: Indices, literal: bool
) -> tuple[dict[int, Values], NDArray[np.bool_]]:
    """Return the columns in use by position, with only the rows that are examples, and those."""
    used = {roles.user, roles.sensitive, roles.split, roles.group, *roles.targets, *roles.inputs}

    def columns(kept: NDArray[np.bool_] | None) -> dict[int, Values]:
        named = enumerate(zip(cells.names, cells.columns, strict=True))
        return {at: Values(name, it, kept, literal) for at, (name, it) in named if at in used}

    table = columns(None)
    users = None if roles.user is None else table[roles.user]
    complete = np.all([table[at].is_given for at in roles.targets], axis=0)
    if users is not None:
        complete &= users.is_filled
    if not complete.any():
        raise InputError("no row has both a user and a target")
    if not complete.all():
        count = (~complete).sum()
        notices.print(f"Left out {count:,} rows that have no user or no target", style="yellow")
    usable = complete
    if not literal:
        labelled = [*label_columns(cells, table.keys()), *table.values()]
        usable = complete & ~summary_rows(labelled, users, complete, ends, table[roles.targets[0]])
    dropped = np.flatnonzero(complete & ~usable)
    if len(dropped):
        numbers = listed([str(row + 1) for row in dropped])
        notices.print(f"Left out summary rows and footnotes: row {numbers}", style="yellow")
    # Other rows, such as one of units, must not decide how a column is read.
    return (table if usable.all() else columns(usable)), usable


def _coded(table: dict[int, Values], roles: _Roles) -> set[int]:
    """Return the columns whose numbers are codes, going by their names or a data frame's types."""
    named = {at for at in roles.inputs if at not in roles.kept and is_named_as_code(table[at].name)}
    return named | {at for at, values in table.items() if values.is_typed_code}


def _key_reasons(columns: dict[int, Values], keys: Keys) -> dict[int, str]:
    kinds = {at: keys.kind(values) for at, values in columns.items()}
    return {at: f"left out, as {kind} (--keep uses it)" for at, kind in kinds.items() if kind}


def _others(
    names: list[str], roles: _Roles, left_out: dict[int, str], target_roles: list[str]
) -> tuple[tuple[str, str], ...]:
    """Say why each column that is not an input is not."""
    unnamed = set(range(len(names))) - set(roles.inputs)
    reasons = dict.fromkeys(unnamed, "left out, as it has no name (--keep uses it)") | left_out
    reasons |= dict.fromkeys(roles.ignored, "left out by --ignore")
    if roles.sensitive is not None:
        reasons[roles.sensitive] = "the sensitive attribute, not an input"
    if roles.group is not None and roles.group not in roles.inputs:
        reasons[roles.group] = "the user's group (--keep makes it an input too)"
    if roles.user is not None:
        reasons[roles.user] = "the user"
    if roles.split is not None:
        reasons[roles.split] = "the split"
    reasons |= zip(roles.targets, target_roles, strict=True)
    return tuple(
        (name or f"column {at + 1}", reasons[at]) for at, name in enumerate(names) if at in reasons
    )


def _owners(users: Values) -> tuple[NDArray[np.str_], Indices]:
    """Return the sorted ids, which stay text, and each row's position among them."""
    texts = users.texts()
    if not users.literal:
        texts = [" ".join(text.split()) for text in texts]  # a no-break space is a space
    ids, places = np.unique(texts, return_inverse=True)
    folded, first, counts = np.unique(np.strings.lower(ids), return_index=True, return_counts=True)
    if len(folded) < len(ids):
        example = str(ids[first[counts.argmax()]])
        notices.print(
            f"Ids such as {example!r} differ only in case, and stay apart", style="yellow"
        )
    return ids, places[users.codes]
