"""`fedrobust data`: how many users there are, how large they are, and how much they differ."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from numpy.typing import NDArray
from scipy import sparse

from fedrobust._util.files import atomic_write
from fedrobust._util.indices import Indices
from fedrobust.data.columns import SPLITS
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, PADDING, REGRESSION, SEQUENCE
from fedrobust.data.partition import as_classes

MAX_USERS_DRAWN = 200
MAX_CLASSES_DRAWN = 100
CLASS_AXES = {
    CLASSIFICATION: "class",
    REGRESSION: "decile of the first target",
    MULTILABEL: "label, and last for none",
    SEQUENCE: "target token",
}


def show(federation: Federation, out: Path | None) -> None:
    rows, classes = occurrences(federation)
    owners = np.repeat(np.arange(len(federation.users)), federation.sizes)
    shares = _shares(owners[rows], classes, len(federation.users))
    skews = label_skews(shares, classes)
    dealt = np.random.default_rng(0).permutation(owners)
    by_chance = label_skews(_shares(dealt[rows], classes, len(federation.users)), classes)
    sizes = np.percentile(federation.sizes, [0, 10, 50, 90, 100], method="nearest")
    print(repr(federation))
    print("examples a user: least {:,}, p10 {:,}, median {:,}, p90 {:,}, most {:,}".format(*sizes))
    print(
        f"label skew: mean {skews.mean():.3f}, p90 {np.percentile(skews, 90):.3f}; "
        f"{by_chance.mean():.3f} if examples were dealt at random\n"
        "  (the total variation between a user's labels and everyone's, from 0 to 1)"
    )
    if federation.splits is not None:
        counts = zip(np.bincount(federation.splits, minlength=len(SPLITS)), SPLITS, strict=True)
        print("its own split:", ", ".join(f"{count:,} {name}" for count, name in counts if count))
    print(f"one example's shape: {federation.example_shape}")
    if federation.schema:
        print("columns:", *federation.schema.described(), sep="\n  ")
    path = out or Path(f"{federation.name}-users.png")
    with atomic_write(path) as scratch:
        _draw(federation, shares, skews, scratch)
    print(f"Wrote {path}")


def occurrences(data: Federation) -> tuple[Indices, Indices]:
    """Return the row and the class of each label. A row with no flag has a class of its own."""
    if data.task == SEQUENCE:
        rows, places = np.nonzero(data.labels != PADDING)
        return rows, data.labels[rows, places]
    if data.task == MULTILABEL:
        rows, flags = np.nonzero(np.c_[data.labels, ~data.labels.any(axis=1)])
        return rows, flags
    return np.arange(len(data.labels)), as_classes(data.labels)


def label_skews(shares: Any, classes: Indices) -> NDArray[np.float64]:
    overlap = shares.copy()
    overlap.data = np.minimum(shares.data, (np.bincount(classes) / len(classes))[shares.indices])
    return 1 - overlap.sum(axis=1)


def _shares(owners: Indices, classes: Indices, users: int) -> Any:
    """Return each user's mix of classes, one sparse row each."""
    weights = 1 / np.bincount(owners)[owners]
    return sparse.coo_array((weights, (owners, classes)), (users, classes.max() + 1)).tocsr()


@rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def _draw(data: Federation, shares: Any, skews: NDArray[np.float64], path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    by_size, by_skew, mixes = figure.subplots(1, 3)
    low, high = data.sizes.min(), data.sizes.max() + 1
    by_size.hist(data.sizes, np.geomspace(low, high, 31) if high > 30 * low else 30)
    by_size.set(xlabel="examples", ylabel="users", xscale="log" if high > 30 * low else "linear")
    if high > 30 * low:
        by_size.xaxis.set_major_formatter(LogFormatter())
    by_skew.hist(skews, 30, range=(0, 1), color="C1")
    by_skew.set(xlabel="label skew", ylabel="users")
    ranks = np.linspace(0, len(skews) - 1, min(len(skews), MAX_USERS_DRAWN)).astype(int)
    drawn = shares[skews.argsort()[ranks]][:, :MAX_CLASSES_DRAWN]
    image = mixes.imshow(drawn.toarray().T, aspect="auto", cmap="Blues", interpolation="nearest")
    mixes.set(xlabel="users, from least to most skewed", xticks=[])
    mixes.set(ylabel=CLASS_AXES[data.task])
    mixes.yaxis.get_major_locator().set_params(integer=True)
    figure.colorbar(image, label="share of the user's labels")
    figure.suptitle(repr(data))
    figure.savefig(path, dpi=110)
