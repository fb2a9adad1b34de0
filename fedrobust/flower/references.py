"""Arrays that a message carries by reference. They become bytes only for a SuperLink."""

from functools import cached_property
from typing import Any

from flwr.app import Array, ArrayRecord
from flwr.common.constant import SType
from numpy.typing import NDArray

from fedrobust._util.devices import is_on_device, to_host


class Reference(Array):
    """Neither the sender nor the receiver may change `values` in place."""

    stype = SType.NUMPY

    def __init__(self, values: Any) -> None:
        vars(self)["values"] = values  # past Flower's bookkeeping of changes

    @cached_property
    def _array(self) -> Array:
        return Array(self.numpy())

    def numpy(self) -> NDArray[Any]:
        return to_host(self.values)

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "shape", "data"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def deflate(self) -> bytes:
        """Flower names an object's class in its bytes, and knows only its own."""
        return self._array.deflate()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.numpy(),)  # a tensor would need the same GPU


def _received(values: NDArray[Any]) -> Reference:
    """Ray lends an array read-only, from a store that must not fill up."""
    return Reference(values.copy())


def refer_to(**arrays: Any) -> ArrayRecord:
    record = ArrayRecord()  # whose constructor would turn them into bytes
    for name, values in arrays.items():
        record[name] = Reference(values)
    return record


def values_of(array: Array) -> Any:
    """Return a tensor as it is, and anything else as a NumPy array."""
    return (
        array.values
        if isinstance(array, Reference) and is_on_device(array.values)
        else array.numpy()
    )
