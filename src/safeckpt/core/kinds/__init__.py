"""Every type that a state may hold beyond containers, scalars and plain tensors."""

from typing import Any

from safeckpt.core.kinds import arrays, classes, configs, records, references, registry, standard, tensors, torch_values
from safeckpt.core.kinds.base import Kind

_ALL = (
    *arrays.KINDS,
    *classes.KINDS,
    *configs.KINDS,
    *records.KINDS,
    *references.KINDS,
    *standard.KINDS,
    *tensors.KINDS,
    *torch_values.KINDS,
    registry.REGISTERED,
)
NAMING_CLASSES = (*records.KINDS, *references.KINDS)
"""Those that only a process with the class imported can load."""
BY_TAG = {kind.tag: kind for kind in _ALL}
_BY_TYPE = {cls: kind for kind in _ALL for cls in kind.types}


def kind_of(value: Any) -> Kind | None:
    """The kind that saves `value`, which is not a tensor."""
    if registry.is_registered(value):
        return registry.REGISTERED
    if type(value) in _BY_TYPE:
        return _BY_TYPE[type(value)]
    # Among torch's safe globals, an attribute dict would pass for an object that is only its attributes.
    own = (records, classes) if isinstance(value, dict) else (classes, records)
    families = (arrays, configs, torch_values, *own, references)
    return next(filter(None, (family.kind_of(value) for family in families)), None)
