"""The picks of a benchmark's tokens: even, skewed, or replayed from a real model."""

import hashlib
import os
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from overlap.config import Config
from overlap.errors import ConfigError

TRACE_VERSION = 1
_SHIPPED = Path(__file__).parent / "traces"


def picks(config: Config, tokens: int, random: torch.Generator, rank: int = 0) -> Tensor:
    """[tokens, top_k], on the generator's device."""
    if config.bench.routing is None:
        return _drawn(config, tokens, random)
    recorded = read_trace(config)
    # Each rank goes on in the text where the one before has stopped.
    return recorded[torch.arange(rank * tokens, (rank + 1) * tokens) % len(recorded)].to(
        random.device
    )


def _drawn(config: Config, tokens: int, random: torch.Generator) -> Tensor:
    """Distinct random picks, with loads that rise evenly from 1 to `skew` over shuffled experts."""
    experts, top_k, skew = config.model.num_experts, config.model.top_k, config.bench.skew
    groups, top_groups, device = config.router.groups, config.router.top_groups, random.device
    order = torch.randperm(experts, generator=torch.Generator().manual_seed(0))
    loads = torch.linspace(1, skew, experts)[order].to(device)
    noise = torch.empty(tokens, experts, device=device).exponential_(generator=random)
    if top_groups and top_groups < groups:
        config.router.check_groups(experts, top_k)
        grouped = noise.view(tokens, groups, -1)
        closed = grouped.amin(2).topk(groups - top_groups).indices
        grouped[torch.arange(tokens, device=device)[:, None], closed] = torch.inf
    odds = loads.clone()
    # A token takes an expert once at most, which flattens the loads. This corrects for it.
    for _ in range(8 if skew > 1 else 0):
        seen = (odds / noise).topk(top_k).indices.flatten().bincount(minlength=experts)
        odds *= loads / (seen + 1)
        odds /= odds.sum()
    return (odds / noise).topk(top_k).indices


def fingerprint(config: Config) -> str | None:
    """Stands for the picks in a user's own trace, which may change under the same name."""
    name = config.bench.routing
    if name is None or name in (path.stem for path in _SHIPPED.glob("*.npz")):
        return None
    try:
        return hashlib.sha256(read_trace(config).numpy().tobytes()).hexdigest()[:16]
    except ConfigError:  # which measuring the point will report
        return "unreadable"


def read_trace(config: Config) -> Tensor:
    """The picks of `bench.routing_layer` in `bench.routing`."""
    name, layer, model = str(config.bench.routing), config.bench.routing_layer, config.model
    shipped = {path.stem: path for path in _SHIPPED.glob("*.npz")}
    try:
        with np.load(shipped.get(name) or os.path.expanduser(name)) as file:
            version, experts, ids = int(file["version"]), int(file["experts"]), file["ids"]
    except OSError as error:
        also = f"; the package has {', '.join(shipped)}"
        raise ConfigError(f"bench.routing: cannot read {name}: {error.strerror}{also}") from None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ConfigError(f"bench.routing: {name} is no .npz of version, experts and ids") from None
    if version != TRACE_VERSION:
        raise ConfigError(f"bench.routing: {name} has version {version}, not {TRACE_VERSION}")
    if (
        ids.ndim != 3
        or not ids.size
        or ids.dtype.kind not in "iu"
        or not 0 <= ids.min() <= ids.max() < experts
    ):
        raise ConfigError(
            f"bench.routing: the ids in {name} must be [layers, tokens, top_k] integers from 0 to "
            f"{experts - 1}"
        )
    if (experts, ids.shape[2]) != (model.num_experts, model.top_k):
        raise ConfigError(
            f"bench.routing: {name} needs model.num_experts={experts} model.top_k={ids.shape[2]}"
        )
    if layer >= len(ids):
        raise ConfigError(f"bench.routing_layer: {name} has layers 0 to {len(ids) - 1}")
    return torch.from_numpy(ids[layer].astype(np.int64))
