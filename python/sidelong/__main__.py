"""The `sidelong` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from sidelong._cli import run


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["run"]:  # it needs none of the packages below, whose versions the models pin
        run.main(arguments[1:])
    missing = [name for name in ("matplotlib", "numpy", "rich") if find_spec(name) is None]
    if missing:
        raise SystemExit(f"The sidelong command needs {', '.join(missing)}: pip install 'sidelong[cli]'")
    from sidelong._cli import demo, draw, info
    from sidelong._cli.bench import (
        edges,
        graph_layers,
        layers,
        models,
        neighbors,
        pair_attention,
        pointcept,
        residual,
        softmax,
    )
    from sidelong._cli.failures import explained

    parser = argparse.ArgumentParser("sidelong", description="Fused attention kernels for Hopper GPUs and CPUs.")
    commands = parser.add_subparsers(required=True, metavar="command")
    demo.configure(commands.add_parser("demo", help="train pair blocks on a real protein, beside PyTorch"))
    info.configure(commands.add_parser("info", help="print the build, the devices and their kernels"))
    commands.add_parser("run", help=run.HELP)
    bench = commands.add_parser("bench", help="check and time an operation beside its peers")
    operations = bench.add_subparsers(required=True, metavar="operation")
    pair_attention.configure(operations.add_parser("pair-attention", help="pair-biased attention"))
    layers.configure(operations.add_parser("layers", help="the pair layers and their block"))
    softmax.configure(operations.add_parser("softmax", help="masked softmax"))
    residual.configure(operations.add_parser("residual", help="the residual epilogue"))
    edges.configure(operations.add_parser("edges", help="attention over edges"))
    graph_layers.configure(operations.add_parser("graph-layers", help="PyG's attention layers, whole"))
    neighbors.configure(operations.add_parser("neighbors", help="the search for nearest neighbours"))
    pointcept.configure(operations.add_parser("pointcept", help="a training step of Point Transformer V1 and V2"))
    models.configure(operations.add_parser("models", help="protein models: a block, or a whole prediction"))
    draw.configure(commands.add_parser("draw", help="redraw pages' tables and plots from benchmarks' JSON files"))
    with explained():
        options = parser.parse_args(arguments)
        options.run(options)


if __name__ == "__main__":
    main()
