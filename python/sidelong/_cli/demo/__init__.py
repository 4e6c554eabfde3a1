"""`sidelong demo`: trains the same model twice from one seed, on sidelong and on plain PyTorch."""

import argparse
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from torch import Tensor

import sidelong
from sidelong._cli import eager_layers
from sidelong._cli.demo import structure
from sidelong._cli.demo.model import BLOCKS, DistanceModel, RunBlock
from sidelong._cli.demo.protein import GIVEN, Example, sample
from sidelong._cli.info import describe_device
from sidelong._cli.measure import peak_bytes
from sidelong._cli.options import add_device, choose_device, new_file, positive

LEARNING_RATE = 8e-3
STAGES = 4  # how many stretches of the run the table shows


@dataclass(frozen=True)
class Setup:
    length: int  # with padding
    width: int
    steps: int
    dtype: torch.dtype


SETUPS = {"cpu": Setup(64, 32, 200, torch.float32), "cuda": Setup(800, 64, 120, torch.bfloat16)}


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    step_ms: float
    peak_bytes: int
    example: Example  # a fresh one, and the trained model's answer to it
    predicted: Tensor


def picture_file(text: str) -> Path:
    path = new_file(text)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"must end in .png, .jpg, .pdf or .svg, got {text!r}")
    return path


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    steps_help = f"default: {SETUPS['cpu'].steps} on a CPU, {SETUPS['cuda'].steps} on a GPU"
    parser.add_argument("--steps", type=positive, help=steps_help)
    parser.add_argument("--picture", type=picture_file, metavar="FILE", help="save the distance maps here")
    structure_help = "a PDB or mmCIF file, gzipped or not, to train on (default: entry 7DDO)"
    parser.add_argument("--structure", type=lambda text: Path(text).expanduser(), metavar="FILE", help=structure_help)
    parser.set_defaults(run=run)


def mean_error(predicted: Tensor, example: Example) -> Tensor:
    return ((predicted - example.distances).abs() * example.hidden).sum() / example.hidden.sum()


def train(
    name: str, run_block: RunBlock, protein: structure.Structure, setup: Setup, device: torch.device, progress: Progress
) -> Outcome:
    steps = setup.steps
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    model = DistanceModel(setup.width, run_block).to(device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(0.1 + done / 10, 1, 3 - 3 * done / steps))

    def predict(example: Example) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=setup.dtype == torch.bfloat16):
            predicted: Tensor = model(example)
        return predicted

    task = progress.add_task(name, total=steps, loss="")
    losses, times = [], []
    for _ in range(steps):
        example = sample(protein, setup.length, generator, device)
        start = time.perf_counter()
        loss = mean_error(predict(example), example)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        times.append(1000 * (time.perf_counter() - start))
        progress.update(task, advance=1, loss=f"{statistics.mean(losses[-10:]):5.2f} Å")

    example = sample(protein, setup.length, generator, device)
    peak = peak_bytes(lambda: mean_error(predict(example), example).backward(), device)
    with torch.no_grad():
        return Outcome(losses, statistics.median(times), peak, example, predict(example))


def summarize(outcomes: dict[str, Outcome], steps: int, kernel: str) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for name in outcomes:
        table.add_column(name, justify="right")
    runs = outcomes.values()
    stage = -(-steps // STAGES)
    for first in range(0, steps, stage):
        cells = (f"{statistics.mean(each.losses[first : first + stage]):.2f} Å" for each in runs)
        table.add_row(f"loss, steps {first + 1} to {min(first + stage, steps)}", *cells)
    table.add_row("loss, a fresh example", *(f"{mean_error(each.predicted, each.example):.2f} Å" for each in runs))
    table.add_row("time a step", *(f"{each.step_ms:.0f} ms" for each in runs))
    table.add_row("peak memory of a step", *(f"{each.peak_bytes / 1e6:,.0f} MB" for each in runs))
    table.add_row("kernels", kernel, "eager")
    return table


def run(options: argparse.Namespace) -> None:
    device = choose_device(options.device, "sm80")
    protein = structure.built_in() if options.structure is None else structure.read(options.structure)
    setup, tokens = SETUPS[device.type], len(protein.positions)
    setup = replace(setup, steps=options.steps or setup.steps, length=min(setup.length, tokens + tokens // 8))
    console = Console(highlight=False, markup=False)
    extent = f"all {tokens} tokens" if setup.length >= tokens else f"crops of its {tokens} tokens"
    console.print(f"{BLOCKS} PairBlocks learn to fill in a structure's distance map from {GIVEN:.0%} of it.")
    console.print(f"Data: {protein.credit}.")
    console.print(f"{describe_device(device)}: {extent}, padded to {setup.length}; width {setup.width}.")
    console.print("The loss is the mean error of the hidden distances.\n")

    kernels = set()

    def fused(block: sidelong.nn.PairBlock, z: Tensor, mask: Tensor) -> Tensor:
        kernels.add(sidelong.kernel_for(sidelong.triangle_multiplication, z, mask, **block.outgoing.arguments()))
        return block(z, mask)

    contenders: dict[str, RunBlock] = {"sidelong": fused, "PyTorch": eager_layers.run_block}
    columns = ("{task.description:8}", BarColumn(30), MofNCompleteColumn(), TextColumn("{task.fields[loss]}"))
    with Progress(*columns, TimeElapsedColumn(), console=console) as progress:
        outcomes = {name: train(name, each, protein, setup, device, progress) for name, each in contenders.items()}
    console.print(summarize(outcomes, setup.steps, ", ".join(sorted(kernels))))

    if options.picture is not None:
        from sidelong._cli.demo.picture import save_picture

        save_picture(outcomes["sidelong"].example, outcomes["sidelong"].predicted, protein.credit, options.picture)
        console.print(f"Saved the distance maps to {options.picture}")
