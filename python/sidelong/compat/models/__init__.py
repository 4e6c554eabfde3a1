"""Routes the pair layers of protein models, and the attention of Pointcept's Point Transformers, to sidelong."""

from sidelong.compat.models import _boltz, _boltzgen, _esmfold, _esmfold2, _openfold3, _pointcept, _protenix
from sidelong.compat.models._calls import calls
from sidelong.compat.models._sites import Model, Original, replace

__all__ = ["calls", "install", "uninstall"]

_MODELS = {
    "boltz": _boltz.MODEL,
    "boltzgen": _boltzgen.MODEL,
    "esmfold": _esmfold.MODEL,
    "esmfold2": _esmfold2.MODEL,
    "openfold3": _openfold3.MODEL,
    "pointcept": _pointcept.MODEL,
    "protenix": _protenix.MODEL,
}
_originals: dict[str, list[Original]] = {}


def install(model: str) -> None:
    """Makes a model use sidelong, in the whole process. A second call does nothing.

    Args:
        model: "boltz", "boltzgen", "esmfold", "esmfold2", "openfold3", "pointcept" or "protenix".

    Raises:
        RuntimeError: The model's code is not that of a version that sidelong knows. Nothing is changed.
    """
    found = _find("install", model)
    if model not in _originals:
        _originals[model] = replace(found)


def uninstall(model: str) -> None:
    """Undoes `install(model)`, if it is in force."""
    _find("uninstall", model)
    for owner, name, original in _originals.pop(model, []):
        setattr(owner, name, original)


def _find(call: str, model: str) -> Model:
    if not isinstance(model, str) or model not in _MODELS:
        raise ValueError(f"{call}: model must be one of {', '.join(map(repr, _MODELS))}, got {model!r}")
    return _MODELS[model]
