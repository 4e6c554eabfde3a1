"""Replaces functions of a model's package, once they are seen to be the ones that the replacements were written for."""

import ast
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple

Function = Callable[..., Any]


@dataclass(frozen=True)
class Site:
    """A function that is replaced, or with neither `new` nor `wrap`, one whose behaviour the replacements rely on."""

    path: str  # module:Class.method or module:function
    fingerprints: str  # one for each known form, with spaces between
    new: Function | None = None
    wrap: Callable[[Function], Function] | None = None  # makes the replacement from the original


@dataclass(frozen=True)
class Model:
    package: str
    versions: str  # for the error message; the fingerprints decide
    sites: Sequence[Site]
    environment: Mapping[str, str] = field(default_factory=dict)  # defaults, which the package reads as it loads


class Original(NamedTuple):
    owner: object
    name: str
    function: Function


def replace(model: Model) -> list[Original]:
    """Replaces every site, or raises and replaces none."""
    for name, value in model.environment.items():
        os.environ.setdefault(name, value)
    found = [(site, _check(model, site)) for site in model.sites]
    replaced = []
    for site, original in found:
        if new := site.wrap(original.function) if site.wrap else site.new:
            setattr(original.owner, original.name, new)
            replaced.append(original)
    return replaced


def _check(model: Model, site: Site) -> Original:
    __import__(model.package)  # a package that is not installed is not a changed one
    module, _, inner = site.path.partition(":")
    outer, _, name = inner.rpartition(".")
    advice = f"sidelong knows the layers of {model.package} {model.versions}; install one of those"
    try:
        owner = resolve_name(f"{module}:{outer}")
        function = getattr(owner, name)
    except (AttributeError, ModuleNotFoundError) as error:
        if isinstance(error, ModuleNotFoundError) and not f"{module}.".startswith(f"{error.name}."):
            raise
        raise RuntimeError(f"install: {site.path} is missing. {advice}") from error
    if (found := fingerprint(function)) not in site.fingerprints.split():
        raise RuntimeError(f"install: {site.path} has changed or is already patched (fingerprint {found}). {advice}")
    return Original(owner, name, function)


def fingerprint(function: Function) -> str:
    """Of the source, less its layout, comments, docstring and annotations. It is the same in every Python."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return "unreadable"
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:8]


def _words(node: object) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in ("annotation", "returns") and value is not None and value != []:
                yield name
                yield from _words(value)
        yield "end"
