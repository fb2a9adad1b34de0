"""The messages between server and nodes. Users are addressed by their position on the node.

| message          | request, besides users and their range  | reply                            |
|------------------|-----------------------------------------|----------------------------------|
| `query.users`    | (neither)                               | hosted (ids, sizes), node        |
| `query.totals`   |                                         | totals, to fit the scaling       |
| `query.targets`  |                                         | class counts, medians or shares  |
| `query.states`   | algorithm, weights                      | sums of what the users keep      |
| `query.path`     | (neither) plan, scaling                 | the training path, and why       |
| `query.constant` | plan, scaling, metrics, constant        | scores, of that answer           |
| `evaluate`       | plan, scaling, metrics, model           | scores: the loss and each metric |
| `query.counts`   | plan, scaling, model                    | counts, by class and group       |
| `train`          | the same, work, step, perhaps weights   | change, outcome                  |
| `evaluate.alone` | the same, metrics, rates, scored splits | scores with users' own models    |

With weights, `change` is their weighted sum; without, it has a row per user. A reply about users
also names them, by id. With `work`, `evaluate` gives the local objective in place of the loss. With
`next`, the node builds the next cohort's schedule before it replies.
With `algorithm`, users run that local algorithm, and in a simulation what they have `kept` travels
both ways. With `updates`, the node clips each change or tells its norm.
"""

from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import ArrayLike

from fedrobust._util.devices import is_on_device
from fedrobust._util.errors import first_line
from fedrobust.errors import FedrobustError
from fedrobust.flower.references import values_of

_Fields = TypeVar("_Fields", bound=NamedTuple)


def encode(**arrays: ArrayLike) -> ArrayRecord:
    """Make copies, for strategies and apps that may do as they like with them."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def decode(kind: type[_Fields], record: ArrayRecord | ConfigRecord) -> _Fields:
    """Read a named tuple from the record that was made of its `_asdict()`."""
    values: list[Any] = [record[name] for name in kind._fields]
    return kind._make(values_of(value) if isinstance(value, Array) else value for value in values)


class Reply(NamedTuple):
    """A node's answer, whose arrays the server checks as it reads them."""

    node: int
    content: RecordDict

    def array(self, record: str, name: str, shape: tuple[int, ...] | None, kinds: str = "f") -> Any:
        """Return an array of this shape, or any vector, whose dtype has one of these kinds.

        A node in this process may leave a tensor on its GPU instead.
        """
        try:
            array = values_of(cast(ArrayRecord, self.content[record])[name])
        except (KeyError, AttributeError, ValueError, TypeError, EOFError) as error:
            raise self.fault(f"has no readable {record}/{name} ({first_line(error)})") from error
        fits = array.ndim == 1 if shape is None else array.shape == shape
        if not fits:
            raise self.fault(f"has {record}/{name} of shape {array.shape}, not {shape or '(n,)'}")
        if not is_on_device(array) and array.dtype.kind not in kinds:
            raise self.fault(f"has {record}/{name} of type {array.dtype}")
        return array

    def fault(self, problem: str) -> FedrobustError:
        return FedrobustError(f"the reply of node {self.node} {problem}")
