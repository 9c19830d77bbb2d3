"""Each rank's peak host memory while it loads and saves a transformers model.

python launch/bench_pretrained.py FOLDER [--gigabytes 1] [--ranks 4] [--cases bf16 fp8 ...]

It writes a Qwen3-MoE whose experts are 90% of its size into a temporary folder inside FOLDER, and
starts new CPU ranks for each case. FOLDER keeps bench.json. It needs Linux, for the kernel's record
of the peak.
"""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.launcher import LaunchConfig, elastic_launch

import overlap
from overlap.cli.bench_report import publish
from overlap.experiments.bench.table import Row, Table, Timing

BLOCK = 128
#: A layer of `write_models`, with its share of the embeddings.
LAYER_BYTES = 168e6
#: The folder, and the keywords of `from_pretrained`. `whole` reads with stock transformers.
CASES: dict[str, tuple[str, dict[str, Any] | None]] = {
    "bf16": ("bf16", {}),
    "fp8": ("fp8", {}),
    "bf16-sharded": ("bf16", {"fully_shard": True}),
    "fp8-sharded": ("fp8", {"fully_shard": True}),
    "whole": ("bf16", None),
}


def write_models(folder: Path, layers: int) -> tuple[int, int]:
    """Write one model in bf16 and in FP8. Returns its bytes in bf16, and those of its experts."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=1408 * layers,
        hidden_size=1024,
        moe_intermediate_size=384,
        num_experts=64,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=128,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "bf16")
    sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    del model

    stored = load_file(folder / "bf16/model.safetensors")
    for name in [name for name in stored if "_proj" in name]:
        blocks = stored[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        stored[name] = (blocks / scales).to(torch.float8_e4m3fn).view(stored[name].shape)
        stored[f"{name}_scale_inv"] = scales.squeeze((1, 3))
    settings = json.loads((folder / "bf16/config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "fp8").mkdir()
    (folder / "fp8/config.json").write_text(json.dumps(settings))
    save_file(stored, folder / "fp8/model.safetensors", {"format": "pt"})
    return sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)


def resident(field: str) -> int:
    """In bytes. `VmRSS` is the process's memory now, mapped files included; `VmHWM` its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path, case: str) -> dict[str, float]:
    """On each rank."""
    source, options = CASES[case]
    kind = transformers.Qwen3MoeForCausalLM  # imports the model's code
    transformers.logging.disable_progress_bar()
    with overlap.Runtime(device="cpu") as runtime:
        idle = resident("VmRSS")
        figures: dict[str, float] = {"idle": idle}

        def record(name: str, call: Any) -> Any:
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
            start, result = time.perf_counter(), call()
            figures[f"{name} seconds"] = time.perf_counter() - start
            figures[name] = resident("VmHWM") - idle
            return result

        def load() -> Any:
            if options is None:
                return overlap.parallelize(kind.from_pretrained(folder / source), runtime)
            return overlap.from_pretrained(folder / source, runtime, **options)

        model = record("load", load)
        record("save", lambda: overlap.save_pretrained(model, folder / "saved"))
    return figures


def check_saved(folder: Path, source: str) -> None:
    """The figures count only if the saved weights are the source's."""
    saved, stored = (load_file(folder / name / "model.safetensors") for name in ("saved", source))
    assert saved.keys() == {name for name in stored if not name.endswith("_scale_inv")}
    for name, tensor in saved.items():
        expected = stored[name]
        if (scales := stored.get(f"{name}_scale_inv")) is not None:
            expected = (expected.float() * scales.kron(torch.ones(BLOCK, BLOCK))).bfloat16()
        assert torch.equal(tensor, expected), name


def tables(args: argparse.Namespace) -> Iterator[Table]:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    here = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=args.ranks,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        run_id="bench",
        max_restarts=0,
    )
    with tempfile.TemporaryDirectory(dir=args.folder) as made:
        folder = Path(made)
        size, experts = write_models(folder, max(1, round(args.gigabytes * 1e9 / LAYER_BYTES)))
        yield Table("model", "The model", [], {"MB": size / 1e6, "experts": experts / size})
        for case in args.cases:
            ranks = elastic_launch(here, measure)(folder, case).values()
            check_saved(folder, CASES[case][0])
            worst = {name: max(rank[name] for rank in ranks) for name in next(iter(ranks))}
            rows = [
                Row(
                    step,
                    Timing.of([1e3 * worst[f"{step} seconds"]]),
                    {"MB added": worst[step] / 1e6, "of the model": worst[step] / size},
                )
                for step in ("load", "save")
            ]
            yield Table("case", case, rows, {"MB before": worst["idle"] / 1e6})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    publish(tables(args), torch.device("cpu"), args.folder)


if __name__ == "__main__":
    main()
