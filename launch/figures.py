"""Measures every published figure, and writes the docs' tables from the results.

python launch/figures.py             # every part
python launch/figures.py links fp8   # only these
python launch/figures.py --write     # no measuring: from the results in docs/figures/

figures.yaml, beside it, has each part's commands and the template of its block in the docs.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import torch
import yaml
from pydantic import BaseModel, ConfigDict

from overlap.experiments.bench import setting
from overlap.experiments.sweep import plots, recommendation
from overlap.experiments.sweep.results import Log
from overlap.files import replace_file

ROOT = Path(__file__).parents[1]
MOST_SECONDS = 600
#: What a template sees of a bench's table, or of a sweep's point.
Entry = dict[str, Any]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str
    run: list[str] = []
    gpu: bool = True
    #: Whether its sweep gives the README's pictures.
    pictures: bool = False


def arguments_of(command: str, out: Path) -> list[str]:
    """The results go to `out`, which takes the place of DIR or else follows --out."""
    program, *words = shlex.split(command)
    words += ["--out", "DIR"] * ("DIR" not in words)
    start = [sys.executable, *["-m", "overlap"] * (program == "overlap")]
    return [*start, *(str(out) if word == "DIR" else word for word in words)]


def bench_entries(out: Path) -> Iterator[Entry]:
    """A table has its point's settings, its summary, and each row under its name."""
    for point in json.loads((out / "bench.json").read_text())["points"]:
        about = {key: point[key] for key in ("comm_sms", "runtime") if key in point}
        for table in point["tables"]:
            entry = about | point["sweep"] | {key: table[key] for key in ("name", "title", "notes")}
            for row in table["rows"]:
                ms = row["ms"]
                entry[row["name"]] = {"ms": ms["median"], "low": ms["low"], "high": ms["high"]}
                entry[row["name"]] |= row["figures"]
            yield entry | table["summary"]


def sweep_entries(out: Path) -> Iterator[Entry]:
    for point in Log(out).ended.values():
        if point.error:
            raise RuntimeError(f"a point of the sweep failed: {point.error}")
        yield {key: value for key, value in point.row().items() if key not in point.setting}


def measure(part: Part, scratch: Path) -> dict[str, Any]:
    """Command number n writes to the folder n in `scratch`."""
    entries, end = list[Entry](), time.monotonic() + MOST_SECONDS
    for number, command in enumerate(part.run):
        print(command, flush=True)
        out, words = scratch / str(number), shlex.split(command)
        left = end - time.monotonic()
        subprocess.run(arguments_of(command, out), cwd=ROOT, timeout=left, check=True)
        found = (sweep_entries if words[1] == "sweep" else bench_entries)(out)
        config = next((Path(word).stem for word in words if word.endswith(".yaml")), None)
        entries += [{"command": number, "config": config} | entry for entry in found]
    machine = setting.machine(torch.device("cuda" if part.gpu else "cpu"))
    return {**machine, "run": part.run, "entries": entries}


def draw(sweep: Path, docs: Path) -> None:
    points = list(Log(sweep).ended.values())
    best = recommendation.judge(points).choice
    assert best is not None
    replace_file(docs / "sweep.svg", plots.budgets(points))
    replace_file(docs / "timeline.svg", plots.lanes(best.timeline))


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.2f}"


def where(entries: list[Entry], *pairs: Any, **values: Any) -> list[Entry]:
    """Those with these values. A key with a dot in it is given before its value."""
    wanted = dict(zip(pairs[::2], pairs[1::2], strict=True)) | values
    return [entry for entry in entries if all(entry.get(k) == v for k, v in wanted.items())]


def one(entries: list[Entry], *pairs: Any, **values: Any) -> Entry:
    if len(found := where(entries, *pairs, **values)) != 1:
        raise jinja2.TemplateError(f"{len(found)} results match {pairs or ''}{values or ''}")
    return found[0]


TEMPLATES = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
TEMPLATES.filters |= {
    "where": where,
    "one": one,
    "number": number,
    "whole": "{:.0f}".format,
    "percent": lambda share, digits=0: "" if share is None else f"{share:.{digits}%}",
    "change": lambda ratio: f"{ratio - 1:+.1%}",
    "ms": lambda row: number(row["ms"]),
    "link": lambda entry: entry["runtime"].rpartition("; ")[2],
    "spread": lambda row: f"{number(row['ms'])} ({number(row['low'])} to {number(row['high'])})",
}


def block(name: str, parts: dict[str, Part], stored: dict[str, Any]) -> str | None:
    """The text for the docs, or None if a part that it reads has no results."""
    text = parts[name].text
    needed = jinja2.meta.find_undeclared_variables(TEMPLATES.parse(text)) & parts.keys()
    if not needed <= stored.keys():
        return None
    cards = sorted({stored[part]["card"] for part in needed})
    values = {part: stored[part]["entries"] for part in needed}
    text = TEMPLATES.from_string(text).render(values, cards=" and ".join(cards)).rstrip()
    if not (own := stored.get(name)):
        return text
    commands = "\n".join(["```sh", *own["run"], "```"])
    return f"Measured on an {own['card']}, with torch {own['torch']}:\n\n{commands}\n\n{text}"


def place(name: str, root: Path) -> tuple[Path, re.Match[str]]:
    """The page that has a part's block, and what lies between the block's two marks."""
    pattern = rf"(?<=<!-- figures: {re.escape(name)} -->\n).*?(?=<!-- end -->)"
    pages = sorted([*root.glob("*.md"), *root.glob("docs/*.md")])
    found = [(page, at) for page in pages for at in re.finditer(pattern, page.read_text(), re.S)]
    if len(found) != 1:
        sys.exit(f"error: the docs must have one block for {name}, not {len(found)}")
    return found[0]


def write(name: str, parts: dict[str, Part], root: Path) -> None:
    """A part's block, if its results are stored."""
    stored = {file.stem: json.loads(file.read_text()) for file in root.glob("docs/figures/*.json")}
    page, old = place(name, root)
    if (text := block(name, parts, stored)) is not None and f"{text}\n" != old[0]:
        replace_file(page, f"{old.string[: old.start()]}{text}\n{old.string[old.end() :]}")
        print(f"Wrote {name} in {page}", flush=True)


def measure_and_store(name: str, part: Part, root: Path) -> None:
    """What the commands write stays in runs/."""
    if part.gpu and not torch.cuda.is_available():
        raise RuntimeError("it needs a GPU")
    for folder in ("runs", "docs/figures"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"figures-{name}-", dir=root / "runs"))
    results = json.dumps(measure(part, scratch))
    rounded = json.loads(results, parse_float=lambda text: float(f"{float(text):.5g}"))
    replace_file(root / f"docs/figures/{name}.json", json.dumps(rounded) + "\n")
    if part.pictures:
        draw(scratch / "0", root / "docs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="PART")
    parser.add_argument("--write", action="store_true", help="only write the docs")
    parser.add_argument("--parts", type=Path, default=ROOT / "launch/figures.yaml")
    parser.add_argument("--root", type=Path, default=ROOT, help="has README.md and docs/")
    args = parser.parse_args()
    parts = {name: Part(**part) for name, part in yaml.safe_load(args.parts.read_text()).items()}
    measured = [name for name in parts if parts[name].run]
    if unknown := set(args.names) - set(measured):
        parser.error(f"there is no part {min(unknown)}. These are: {', '.join(measured)}")

    failed, root = [], args.root.resolve()
    names = [] if args.write else args.names or measured
    steps = [(name, partial(measure_and_store, name, parts[name], root)) for name in names]
    for name, step in [*steps, *((name, partial(write, name, parts, root)) for name in parts)]:
        try:
            step()
        except Exception as error:  # the other parts still get their turn
            print(f"error: {name}: {error}", file=sys.stderr, flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"error: these failed, and keep their old figures: {' '.join(failed)}")


if __name__ == "__main__":
    main()
