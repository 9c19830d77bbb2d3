"""Measures every published figure, and writes the docs' tables from the results.

python launch/figures.py runs/figures             # all parts that the folder does not hold yet
python launch/figures.py runs/figures links fp8   # only these
python launch/figures.py runs/figures --write     # no measuring: from results made elsewhere

figures.yaml, beside it, lists the parts. To measure one again, remove its folder.
"""

import argparse
import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic import BaseModel, ConfigDict

from overlap.experiments.bench.setting import card
from overlap.files import replace_file

ROOT = Path(__file__).parents[1]
MOST_SECONDS = 600
#: A table's line: its cells by their columns.
Line = dict[str, str]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: list[str]
    show: list[str] = []
    gpu: bool = True


def arguments_of(command: str, out: Path) -> list[str]:
    program, *words = (str(out) if word == "OUT" else word for word in shlex.split(command))
    if program == "overlap":
        return [sys.executable, "-m", "overlap", *words, "--out", str(out)]
    return [sys.executable, *words]


def measure(part: Part, folder: Path) -> None:
    """The folder gets its name only when all commands have ended well."""
    draft, end = folder.with_suffix(".unfinished"), time.monotonic() + MOST_SECONDS
    shutil.rmtree(draft, ignore_errors=True)
    for number, command in enumerate(part.run):
        print(command, flush=True)
        (out := draft / str(number)).mkdir(parents=True)
        with (out / "printed.txt").open("w") as printed:
            arguments, left = arguments_of(command, out), end - time.monotonic()
            subprocess.run(arguments, cwd=ROOT, stdout=printed, timeout=left, check=True)
    about = {"run": part.run, "on": card(torch.device("cuda" if part.gpu else "cpu"))}
    (draft / "part.json").write_text(json.dumps(about | {"torch": torch.__version__}))
    draft.rename(folder)


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.2f}"


def markdown(lines: list[Line]) -> str:
    columns = list(dict.fromkeys(column for line in lines for column in line))
    rows = [columns, *([line.get(column, "") for column in columns] for line in lines)]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def bench_lines(report: Any, show: list[str]) -> Iterator[tuple[str, Line]]:
    """One for each table of each point, with the kind of table."""
    for point in report["points"]:
        for table in point["tables"]:
            line = {"table": table["title"], **{k: str(v) for k, v in point["sweep"].items()}}
            line |= {"link": point["mirrored_link"]} if "mirrored_link" in point else {}
            for row in table["rows"]:
                median, low, high = (number(row["ms"][key]) for key in ("median", "low", "high"))
                line[f"{row['name']}, ms"] = f"{median} ({low} to {high})"
                shown = (name for name in show if name in row["figures"])
                line |= {f"{row['name']}: {name}": number(row["figures"][name]) for name in shown}
            line |= {name: f"**{number(value)}**" for name, value in table["summary"].items()}
            yield table["name"].split()[0], line


def sweep_lines(path: Path, show: list[str]) -> Iterator[Line]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            swept = {key: value for key, value in row.items() if "." in key}
            yield swept | {name: row[name] and number(float(row[name])) for name in show}


def block(part: Part, folder: Path) -> str:
    """What was run and on what, and then its results. Tables of one kind become one."""
    about, tables = json.loads((folder / "part.json").read_text()), dict[str, list[Line]]()
    texts = [f"On an {about['on']}, with torch {about['torch']}:"]
    texts.append("\n".join(["```sh", *about["run"], "```"]))
    for at, command in enumerate(about["run"]):
        out, (_, verb, *words) = folder / str(at), shlex.split(command)
        if verb == "bench":
            config = next((Path(word).stem for word in words if word.endswith(".yaml")), "default")
            for kind, line in bench_lines(json.loads((out / "bench.json").read_text()), part.show):
                tables.setdefault(kind, []).append({"config": f"`{config}`", **line})
        elif verb == "sweep":
            texts.append(markdown(list(sweep_lines(out / "results.csv", part.show))))
        else:
            printed = (out / "printed.txt").read_text().strip()
            texts.append("\n".join(["```", re.sub(r"\S*\.unfinished/\d+", "OUT", printed), "```"]))
    return "\n\n".join([*texts, *map(markdown, tables.values())])


def place(name: str, docs: Path) -> tuple[Path, re.Match[str]]:
    """The page that has a part's block, and what lies between the block's two marks."""
    pattern = rf"(?<=<!-- figures: {re.escape(name)} -->\n).*?(?=<!-- end -->)"
    pages = sorted(docs.glob("*.md"))
    found = [(page, at) for page in pages for at in re.finditer(pattern, page.read_text(), re.S)]
    if len(found) != 1:
        sys.exit(f"error: {docs} must have one block for {name}, not {len(found)}")
    return found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", metavar="PART")
    parser.add_argument("--write", action="store_true", help="only write the docs")
    parser.add_argument("--parts", type=Path, default=ROOT / "launch/figures.yaml")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    args = parser.parse_args()
    parts = {name: Part(**one) for name, one in yaml.safe_load(args.parts.read_text()).items()}
    if unknown := set(args.names) - parts.keys():
        parser.error(f"there is no part {min(unknown)}. These are: {', '.join(parts)}")

    missing = []
    for name in args.names or parts:
        part, folder = parts[name], args.results.resolve() / name
        page, old = place(name, args.docs)
        if not (folder.exists() or args.write) and (torch.cuda.is_available() or not part.gpu):
            try:
                measure(part, folder)
            except subprocess.SubprocessError as error:
                print(f"error: {error}", file=sys.stderr)
        if not folder.exists():
            missing.append(name)
            continue
        before, after = old.string[: old.start()], old.string[old.end() :]
        replace_file(page, f"{before}{block(part, folder)}\n{after}")
        print(f"Wrote {name} in {page}", flush=True)
    if missing:
        why = "" if torch.cuda.is_available() or args.write else " (there is no GPU)"
        sys.exit(f"error: no results{why} for: {', '.join(missing)}")


if __name__ == "__main__":
    main()
