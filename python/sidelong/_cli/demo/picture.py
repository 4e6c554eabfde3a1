"""Draws the true, given and recovered distance maps."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from sidelong._cli.demo.protein import Example


def save_picture(example: Example, predicted: Tensor, credit: str, path: Path) -> None:
    tokens = int(example.real[0].sum())
    maps = {
        "True": example.distances,
        "Given": example.distances.where(example.given, torch.nan),
        "Recovered": example.distances.where(example.given, predicted),
    }
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    colours = colormaps["viridis_r"].with_extremes(bad="white")
    farthest = float(example.distances.max())
    for each, (title, distances) in zip(axes, maps.items(), strict=True):
        image = each.imshow(distances[:tokens, :tokens].cpu().numpy(), colours, vmin=0, vmax=farthest)
        each.set(title=title, xlabel="token")
    figure.colorbar(image, ax=axes, label="distance (Å)", shrink=0.8)
    figure.supxlabel(credit, fontsize="small", parse_math=False)
    figure.savefig(path, dpi=150)
