"""`sidelong draw`: rewrites the marked regions of a Markdown page. docs/performance.md describes the marks."""

import argparse
import re
import shlex
from pathlib import Path
from urllib.parse import quote

from sidelong._cli.draw import tables
from sidelong._cli.draw.results import PageError, load

REGION = re.compile(r"^(<!-- draw (.*?) -->) *\n(?:((?:(?!<!-- draw ).*\n)*?)(<!-- end -->))?", re.MULTILINE)
TEXTS = {
    "times": tables.times,
    "calls": tables.calls,
    "memory": tables.memory,
    "detail": tables.detail,
    "machine": tables.machine,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("page", type=Path, help="a Markdown file with regions marked <!-- draw KIND FILE.json -->")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    """Writes nothing unless every region can be drawn."""
    try:
        files = draw_page(options.page)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
            print(f"Wrote {path}")
    except (OSError, UnicodeDecodeError, PageError) as error:
        raise SystemExit(f"sidelong draw: {error}") from None


def draw_page(page: Path) -> dict[Path, str]:
    """The new text of the page and of each of its plots."""
    files: dict[Path, str] = {}

    def redraw(region: re.Match[str]) -> str:
        try:
            if region[4] is None:
                raise PageError("the region must close with a line <!-- end -->, got none")
            return f"{region[1]}\n\n{draw_region(region[2], page.parent, files)}\n\n{region[4]}"
        except (OSError, PageError) as error:
            line = region.string.count("\n", 0, region.start()) + 1
            raise PageError(f"{page}, line {line}: {error}") from None

    text, regions = REGION.subn(redraw, page.read_text(encoding="utf-8"))
    if regions == 0:
        raise PageError(f"{page} must have a line <!-- draw KIND FILE.json -->, got none")
    return files | {page: text}


def draw_region(mark: str, folder: Path, plots: dict[Path, str]) -> str:
    kind, names, shapes, peers = parse(mark)
    results = load([folder / name for name in names], shapes, peers)
    if kind in TEXTS:
        return TEXTS[kind](results)
    from sidelong._cli.draw.plot import plot

    picture = Path(names[0]).with_suffix(".svg")
    if folder / picture in plots:
        raise PageError(f"each plot must start with a file of its own, got {names[0]} twice")
    plots[folder / picture] = plot(results)
    return f"![Each peer's time as a multiple of sidelong's]({quote(picture.as_posix())})"


def parse(mark: str) -> tuple[str, list[str], list[str] | None, list[str] | None]:
    form = f"KIND FILE... [--shapes NAME...] [--peers NAME...], with a KIND among {', '.join(TEXTS)}, plot"
    wrong = PageError(f"the mark must be {form}, got {mark!r}")
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--peers", nargs="*")
    try:
        given, unknown = parser.parse_known_args(shlex.split(mark))
    except (argparse.ArgumentError, ValueError):
        raise wrong from None
    if unknown or len(given.words) < 2 or given.words[0] not in (*TEXTS, "plot"):
        raise wrong
    return given.words[0], given.words[1:], given.shapes, given.peers
