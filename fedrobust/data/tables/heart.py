"""UCI Heart Disease as FLamby's Fed-Heart-Disease prepares it: four hospitals, 13 inputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedrobust._util.errors import reading
from fedrobust.data.federation import Federation
from fedrobust.data.named import HEART_HEADER
from fedrobust.data.schema import spans
from fedrobust.data.tables.formats import read_cells
from fedrobust.data.tables.reading import Layout, read_frame
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError

HOSPITAL, TARGET = "hospital", HEART_HEADER[-1]
# Three of the hospitals rarely recorded these.
DROPPED = ("slope", "ca", "thal")
DUMMY_CODED = ("cp", "restecg")


def read_heart(paths: Sequence[Path], name: str, layout: Layout) -> Federation:
    hospitals = []
    for path in paths:
        with reading(path):
            hospitals.append(_complete_rows(path, layout))
    layout = replace(
        layout,
        user_column=layout.user_column or HOSPITAL,
        target=layout.target or TARGET,
        ignore=[*layout.ignore, *DROPPED],
        categorical=[*layout.categorical, *DUMMY_CODED],
    )
    return _dummy_coded(read_frame(pa.concat_tables(hospitals), name, layout))


def _complete_rows(path: Path, layout: Layout) -> pa.Table:
    cells = read_cells(path, (), HEART_HEADER, layout.encoding, layout.sheet)
    if len(cells.columns) != len(HEART_HEADER):
        raise InputError(f"it has {len(cells.columns)} columns, not UCI's {len(HEART_HEADER)}")
    pairs = zip(HEART_HEADER, cells.columns, strict=True)
    columns = {name: Values(name, column).numbers(".") for name, column in pairs}
    complete = ~np.isnan([it for name, it in columns.items() if name not in DROPPED]).any(axis=0)
    columns[TARGET] = np.sign(columns[TARGET])  # 1 to 4 are degrees of disease
    hospital = path.name.split(".")[-2]
    return pa.table({**columns, HOSPITAL: [hospital] * complete.size}).filter(complete)


def _dummy_coded(data: Federation) -> Federation:
    """Drop each coded column's first category, which is then the one with all its inputs 0."""
    assert data.schema
    columns, dropped = list(data.schema.columns), []
    for at, (column, span) in enumerate(zip(columns, spans(columns), strict=True)):
        if column.name in DUMMY_CODED:
            columns[at] = replace(column, categories=column.categories[1:])
            dropped.append(span.start)
    reasons = dict(data.schema.others) | dict.fromkeys(DROPPED, "left out, as mostly missing")
    schema = replace(
        data.schema, columns=tuple(columns), header=HEART_HEADER, others=tuple(reasons.items())
    )
    features = np.ascontiguousarray(np.delete(data.features, dropped, axis=1))
    return replace(data, features=features, schema=schema)
