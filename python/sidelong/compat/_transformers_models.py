"""What `compat.transformers` must know of a model and can learn only from the model's code."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

_UPCAST_OF_QUERY = re.compile(r"\bquery\w*\.(float\(\)|to\((dtype=)?torch\.float32\))")


@cache
def upcasts_scores(layer_class: type) -> bool:
    """Whether the eager attention of this class, or of its nearest base, multiplies `query` and `key` in float32."""
    for names in _modules_of(layer_class):
        if "eager_attention_forward" in names:
            try:
                return bool(_UPCAST_OF_QUERY.search(inspect.getsource(names["eager_attention_forward"])))
            except OSError:  # typed at a prompt. Float32 is right for either kind
                return True
    return False


@cache
def check_calls_interface(config_class: type) -> None:
    """Refuses a model, known by its config, of which no layer would ever call sidelong."""
    paths = [base.__module__ for base in config_class.__mro__ if ".configuration_" in base.__module__]
    modules = [path.replace(".configuration_", ".modeling_") for path in paths]
    layers = [layer for module in modules if module in sys.modules for layer in _attention_layers(module)]
    if layers and not any("ALL_ATTENTION_FUNCTIONS" in names for layer in layers for names in _modules_of(layer)):
        _refuse(layers[0])


def refuse_in_tables() -> None:
    """Some models look their attention layer up in a table of their own, where "sidelong" would be a KeyError.

    From now on, each model that is built first adds an entry to its module's tables, which raises a clear error.
    """
    choose = PreTrainedModel.get_correct_attn_implementation
    if getattr(choose, "refuses_in_tables", False):
        return

    @wraps(choose)
    def add_entries_and_choose(model: Any, *arguments: Any, **options: Any) -> Any:
        for names in _modules_of(type(model)):
            for name, table in names.items():
                if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                    table.setdefault("sidelong", _refusing(table["eager"]))
        return choose(model, *arguments, **options)

    vars(add_entries_and_choose)["refuses_in_tables"] = True
    PreTrainedModel.get_correct_attn_implementation = add_entries_and_choose


def _refusing(layer: type) -> Callable[..., NoReturn]:
    return lambda *_arguments, **_options: _refuse(layer)


def _refuse(layer: type) -> NoReturn:
    raise ValueError(
        f"attn_implementation='sidelong': the model must call Transformers' attention interface, got {layer.__name__}, "
        "which computes attention itself"
    )


def _modules_of(cls: type) -> Iterator[dict[str, Any]]:
    """The globals of the modules that define a class and its bases, its own first."""
    return (vars(sys.modules[base.__module__]) for base in cls.__mro__ if base.__module__ in sys.modules)


def _attention_layers(module: str) -> list[type]:
    classes = [each for each in vars(sys.modules[module]).values() if isinstance(each, type)]
    layers = [each for each in classes if issubclass(each, nn.Module) and "Attention" in each.__name__]
    return [layer for layer in layers if layer.__module__ == module]
