"""Reading a transformers model, each rank its own part.

transformers loads the model from deferred tensors, so it names, converts and checks the weights
without reading one. The model is then spread over the ranks, and each reads what it holds.
"""

import copy
import json
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy

from overlap.distributed.rendezvous import environment
from overlap.errors import CheckpointError, ConfigError, InputError, require_types
from overlap.integrations import fsdp
from overlap.integrations.checkpoint.team import reason
from overlap.integrations.hf import block_scales, boxes
from overlap.integrations.hf.convert import convert, require_transformers
from overlap.integrations.hf.deferred import Deferred
from overlap.integrations.hf.transformers_private import mark_loaded, with_steps
from overlap.integrations.hf.weight_files import open_weights
from overlap.runtime import Runtime
from overlap.runtime.sharding import local

_REFUSED = ("device_map", "quantization_config", "tp_plan", "distributed_config")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
#: Where accelerate has set this, transformers gives zeros to all ranks but a node's first.
_EVERY_RANK_LOADS = {"FSDP_CPU_RAM_EFFICIENT_LOADING": "False"}


def from_pretrained(
    name: str | os.PathLike[str],
    runtime: Runtime,
    *,
    model_class: type | None = None,
    fully_shard: bool | Mapping[str, Any] = False,
    expert_dtype: str | torch.dtype = "bf16",
    **options: Any,
) -> Any:
    """Load a transformers MoE model, with each rank reading only its own part.

    FP8 weights with block scales are dequantised. `model_class` is a model's class or an auto
    class; by default the files name it. With `fully_shard`, which is True or the keywords of
    `overlap.fully_shard`, the model is sharded before it is read. `expert_dtype` is as for `MoE`.

    Other keywords go to transformers' `from_pretrained`, and the result is as there: the model,
    or with `output_loading_info=True` the model and the report.
    """
    require_types(runtime=(runtime, Runtime))
    for refused in _REFUSED:
        if options.get(refused) is not None:
            raise ConfigError(f"{refused} is not supported: the runtime places the weights")
    if not isinstance(fully_shard, bool | Mapping):
        raise InputError(f"fully_shard must be a bool or a dict of keywords, not {fully_shard!r}")
    sharding = fully_shard if isinstance(fully_shard, Mapping) else {} if fully_shard else None
    loader = _Loader(name, runtime, expert_dtype, sharding)
    try:
        loaded = loader.load(model_class, options)
    except Exception as error:  # whatever it is, the other ranks are waiting
        loader.agree(error)
        raise
    loader.agree()
    return loaded


class _Stop(Exception):
    """Ends transformers' `from_pretrained` early."""


def stored_state(kind: type, folder: str | os.PathLike[str]) -> dict[str, Deferred]:
    """What a folder has of the state dict of a model of this class, none of it read yet."""
    settings = require_transformers().PreTrainedConfig.get_config_dict(folder)[0]
    steps = _Listing(block_size=block_scales.block_size(settings, folder))
    with environment(_EVERY_RANK_LOADS), suppress(_Stop):
        with_steps(kind, steps).from_pretrained(folder)
        raise CheckpointError(
            f"this release of transformers does not let us read {folder} in parts"
        )
    return steps.found


def _choose_class(name: object, wanted: Any, source: Any, hub: dict[str, Any]) -> Any:
    transformers = require_transformers()
    if isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel):
        return wanted
    if wanted is not None and not (isinstance(wanted, type) and hasattr(wanted, "from_config")):
        raise InputError(
            "model_class must be a class of transformers, such as "
            f"AutoModelForSequenceClassification, not {wanted!r}"
        )
    config = source
    if not isinstance(config, transformers.PreTrainedConfig):
        config = transformers.AutoConfig.from_pretrained(source, **hub)
    if wanted is not None:
        try:
            with torch.device("meta"):  # the only public way to ask an auto class
                return type(wanted.from_config(copy.deepcopy(config)))
        except ValueError as error:
            raise ConfigError(f"{wanted.__name__} cannot build {name}: {reason(error)}") from None
    kind = getattr(transformers, (config.architectures or [""])[0] or "?", None)
    kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise ConfigError(f"transformers has no class for {name}: pass model_class")
    return kind


def _refuse_adapters(name: Any, hub: dict[str, Any]) -> None:
    """transformers would load their base model, and then fail on the experts' adapters."""
    if path := require_transformers().utils.find_adapter_config_file(name, **hub):
        base = json.loads(Path(path).read_text()).get("base_model_name_or_path")
        raise ConfigError(
            f"{name} holds adapters, not a model: use peft.PeftModel.from_pretrained("
            f"overlap.from_pretrained({base!r}, runtime), {str(name)!r})"
        )


def _deferred_in(model: nn.Module) -> dict[str, Deferred]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Deferred)}


@dataclass
class _Files:
    """The first two `LoadingSteps`."""

    block_size: block_scales.BlockSize | None = field(default=None, kw_only=True)

    def configure(self, config: Any) -> None:
        """The model that we make is not quantised, and must not say so when it is saved."""
        vars(config).pop("quantization_config", None)
        for key in config.sub_configs:
            if (inner := getattr(config, key, None)) is not None:
                self.configure(inner)

    def open(
        self, state: dict[str, Tensor] | None, paths: list[str], weights_only: bool
    ) -> dict[str, Deferred]:
        """The weights, deferred."""
        stored = {name: Deferred.viewing(tensor) for name, tensor in (state or {}).items()}
        for path in paths if state is None else ():
            stored |= open_weights(path, weights_only)
        return block_scales.dequantised(stored, self.block_size)


@dataclass
class _Listing(_Files):
    """The `LoadingSteps` of `stored_state`."""

    found: dict[str, Deferred] = field(default_factory=dict)

    def assigned(self, model: nn.Module) -> None:
        """Stop before transformers draws the weights that the files lack."""
        self.found = _deferred_in(model)
        raise _Stop

    def finished(self, model: nn.Module) -> None:
        """It does not come to this."""


@dataclass
class _Loader(_Files):
    """One call of `from_pretrained`, and its `LoadingSteps`."""

    name: str | os.PathLike[str]
    runtime: Runtime
    expert_dtype: str | torch.dtype
    #: The keywords of `fully_shard`, if the model is to be sharded.
    sharding: Mapping[str, Any] | None
    unread: dict[str, Deferred] = field(default_factory=dict)
    complete: bool = False
    failed: bool = False

    def load(self, model_class: type | None, options: dict[str, Any]) -> Any:
        """What `from_pretrained` returns."""
        config_class = require_transformers().PreTrainedConfig
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        source = options.get("config") or self.name
        if isinstance(source, config_class):
            settings = source.to_dict()
            options = options | {"config": copy.deepcopy(source)}
            self.configure(options["config"])
        else:
            settings = config_class.get_config_dict(source, **hub)[0]
            if not settings:
                _refuse_adapters(source, hub)
        kind = _choose_class(self.name, model_class, source, hub)
        self.block_size = block_scales.block_size(settings, self.name)

        with environment(_EVERY_RANK_LOADS):
            loaded = with_steps(kind, self).from_pretrained(self.name, **options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        if not self.complete:
            self._spread_whole(model)
        if self.sharding is None:
            model.to(self.runtime.device)
        return loaded

    def agree(self, error: Exception | None = None) -> None:
        """Meet the other ranks, and raise if one of them has failed. A failure is told once."""
        if self.failed:
            return
        stage = self.runtime.engine.stage
        reasons = stage.gather(error and reason(error), "load the model")
        self.failed = any(reasons)
        for rank, theirs in zip(stage.members, reasons, strict=True):
            if theirs and error is None:
                raise CheckpointError(f"cannot load {self.name}: on rank {rank}, {theirs}")

    def assigned(self, model: Any) -> None:
        """Take the deferred tensors out of the model, and spread its experts."""
        found = _deferred_in(model)
        # Where the files have both of two tied weights, transformers compares their values.
        pairs = model.all_tied_weights_keys.items()
        compared = {name for pair in pairs if found.keys() >= set(pair) for name in pair}
        for name, value in found.items():
            plain = torch.empty(value.shape, dtype=value.dtype, device="meta")
            if not isinstance(value, nn.Parameter):
                plain = value.compute()
            elif name in compared:
                plain = nn.Parameter(value.compute(), value.requires_grad)
            else:
                plain, self.unread[name] = nn.Parameter(plain, value.requires_grad), value
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, plain)
        self.agree()
        convert(model, self.runtime, self.expert_dtype)
        for name in found:
            mark_loaded(model.get_parameter_or_buffer(name))

    def finished(self, model: nn.Module) -> None:
        """Shard the model if that was asked for, and read this rank's parts."""
        device = self.runtime.device
        if self.sharding is not None:
            self.agree()
            fsdp.fully_shard(model, self.runtime, **self.sharding)
            if isinstance(self.sharding.get("offload_policy"), CPUOffloadPolicy):
                device = torch.device("cpu")
        parameters = dict(model.named_parameters(remove_duplicate=False))
        read = {
            id(parameters[name]): self._read(source, parameters[name], device)
            for name, source in self.unread.items()
        }
        state = {name: read[id(p)] for name, p in parameters.items() if id(p) in read}
        model.load_state_dict(state, strict=False, assign=True)
        self.complete = True

    @torch.no_grad()
    def _read(self, source: Deferred, empty: Tensor, device: torch.device) -> nn.Parameter:
        box = boxes.held(empty)
        if empty.shape != source.shape:  # a mirror has a plain tensor of its own experts
            box = boxes.shifted(box, 0, self.runtime.ep_rank * len(empty))
        tensor = torch.empty_like(empty, device=device)
        source.fill_in(local(tensor), box)
        parameter = nn.Parameter(tensor, empty.requires_grad)
        mark_loaded(parameter)
        return parameter

    def _spread_whole(self, model: nn.Module) -> None:
        """For a model that transformers has read without taking our steps."""
        problem = f"this release of transformers does not let us read {self.name} in parts"
        if self.block_size:
            raise CheckpointError(f"{problem}, so its weights cannot be dequantised")
        warnings.warn(f"{problem}, so each rank reads all", stacklevel=4)
        self.agree()
        convert(model, self.runtime, self.expert_dtype)
        if self.sharding is not None:
            fsdp.fully_shard(model, self.runtime, **self.sharding)
