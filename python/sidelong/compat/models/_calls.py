"""Counts what ran, so that a layer which is left to the model's own code does not go unseen."""

from collections import Counter

import torch

calls: Counter[str] = Counter()
"""How many calls took each path: a function of sidelong, or "model:" and a reason. Compiled code is not counted."""


def count(path: str) -> None:
    if not torch.compiler.is_compiling():  # the compiler would make a graph for each count
        calls[path] += 1


def count_left_to_model(what: str, reason: str) -> None:
    count(f"model: {what}, since {reason}")
