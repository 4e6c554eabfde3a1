"""The calls that protein models make to `cuequivariance_torch`."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

from sidelong.compat.cuequivariance._attention import triangle_attention
from sidelong.compat.cuequivariance._multiplication import triangle_multiplicative_update
from sidelong.compat.cuequivariance._pair_bias import attention_pair_bias

__all__ = ["attention_pair_bias", "install", "triangle_attention", "triangle_multiplicative_update"]

_CALLS = {call.__name__: call for call in (attention_pair_bias, triangle_attention, triangle_multiplicative_update)}

# What the models import, parents first. OpenFold3 asks the second package up to which length the kernels are not used.
_MODULES: dict[str, dict[str, object]] = {
    "cuequivariance_torch": {**_CALLS},
    "cuequivariance_torch.primitives": {},
    "cuequivariance_torch.primitives.triangle": {**_CALLS},
    "cuequivariance_ops_torch": {},
    "cuequivariance_ops_torch.triangle_attention": {"CUEQ_TRIATTN_FALLBACK_THRESHOLD": 0},
}


def install() -> bool:
    """Makes the three calls importable as `cuequivariance_torch`, unless that package is installed.

    Call it before importing the model. Returns whether that name now gives sidelong's calls.
    """
    if find_spec("cuequivariance_torch") is not None:
        return getattr(sys.modules.get("cuequivariance_torch"), "triangle_attention", None) is triangle_attention
    for name, contents in _MODULES.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader=None, is_package=True))
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    return True
