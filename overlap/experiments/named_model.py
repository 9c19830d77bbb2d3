"""`model.transformers`: some layers of a transformers model, with random weights."""

import hashlib
import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from overlap.config import Config, ModelConfig, RouterConfig
from overlap.errors import ConfigError, first_line
from overlap.integrations.hf import parallelize, require_transformers
from overlap.runtime import Runtime
from overlap.runtime.sharding import expert_modules, local

#: The keys whose values come from the model's own config.
SIZES = ("model.hidden_size", "model.intermediate_size", "model.num_experts", "model.top_k")
#: Those that only describe our own model.
UNUSED = (
    "model.shared_experts",
    "model.heads",
    *(f"router.{key}" for key in RouterConfig.model_fields),
)
_USUAL_STD = 0.02


def _refusal(model: ModelConfig, problem: str) -> ConfigError:
    return ConfigError(f"model.transformers: {model.transformers} {problem}")


def _read(model: ModelConfig) -> Any:
    """The whole model's config. No weight is read, and no code of the model's is run."""
    auto, name = require_transformers().AutoConfig, os.path.expanduser(str(model.transformers))
    shipped = yaml.safe_load(Path(__file__).with_name("named_models.yaml").read_text())
    if name in shipped and not os.path.exists(name):
        return auto.for_model(**shipped[name])
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise _refusal(model, "is a folder with no config.json")
    try:
        return auto.from_pretrained(name, trust_remote_code=False).get_text_config()
    except Exception as error:  # transformers and the hub raise a dozen kinds
        known = f"These need no network: {', '.join(shipped)}"
        problem = first_line(error).removesuffix(".")
        raise _refusal(model, f"cannot be read: {problem}. {known}") from None


def _cut(model: ModelConfig) -> Any:
    """The config of `model.layers` of it, in bf16 or wider even if it is published quantised."""
    whole = _read(model)
    values, depth = whole.to_dict(), getattr(whole, "num_hidden_layers", None)
    values.pop("quantization_config", None)
    for key, value in values.items():
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            values[key] = list(itertools.islice(itertools.cycle(value), model.layers))
    values[whole.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = model.layers
    if model.vocab_size:
        values |= {key: None for key in values if key.endswith("_token_id")}
        values["vocab_size"] = model.vocab_size
    try:
        return type(whole).from_dict(values | {"use_cache": False})
    except Exception as error:
        raise _refusal(model, f"cannot be cut to size: {first_line(error)}") from None


def _skeleton(model: ModelConfig, dtype: torch.dtype = torch.float32) -> Any:
    """On the meta device, so that no rank ever holds all the experts."""
    config, auto = _cut(model), require_transformers().AutoModelForCausalLM
    try:
        with torch.device("meta"):
            built = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        raise _refusal(model, f"cannot be built: {first_line(error)}") from None
    if not _experts(built):
        raise _refusal(
            model,
            f"has no experts that can be converted in its first {model.layers} layer(s). If it is "
            "an MoE model that begins with dense layers, raise model.layers",
        )
    return built


def _experts(model: nn.Module) -> list[Any]:
    matrices = ((module, getattr(module, "down_proj", None)) for module in model.modules())
    return [module for module, down in matrices if isinstance(down, Tensor) and down.dim() == 3]


def sized(config: Config) -> Config:
    """The same with the named model's `SIZES`, if it names one."""
    if config.model.transformers is None:
        return config
    built = _skeleton(config.model)
    down, hidden = _experts(built)[0].down_proj, built.config.hidden_size
    owners = ((built.config, "num_experts_per_tok"), *((m, "top_k") for m in built.modules()))
    top_k = next((k for owner in owners if isinstance(k := getattr(*owner, None), int)), None)
    if top_k is None:
        raise _refusal(config.model, "does not say how many experts a token picks")
    sizes = (hidden, down[0].numel() // hidden, len(down), top_k)
    return config.updated(dict(zip(SIZES, sizes, strict=True)))


def check(config: Config) -> None:
    """Refuse a model that cannot be built, and settings that it would ignore."""
    if config.model.transformers is None:
        return
    given, usual = (one.values_of((*SIZES, *UNUSED)) for one in (config, Config()))
    own = sized(config).values_of(SIZES)
    for key, value in given.items():
        if value not in (usual[key], own.get(key, usual[key])):
            raise ConfigError(f"{key}: model.transformers has its own; leave it out")
    if (config.runtime.pp_size or 1) > 1:
        raise ConfigError("runtime.pp_size: model.transformers cannot be cut into a pipeline")


def fingerprint(model: ModelConfig) -> str | None:
    """Stands for the model's config, which may change under the same name."""
    if model.transformers is None:
        return None
    return hashlib.sha256(_cut(model).to_json_string(use_diff=False).encode()).hexdigest()[:16]


def _fold_picks(
    count: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if "top_k_index" in kwargs:
        return args, {**kwargs, "top_k_index": kwargs["top_k_index"] % count}
    return (args[0], args[1] % count, *args[2:]), kwargs


@torch.no_grad()
def _draw(model: Any, runtime: Runtime, seed: int) -> None:
    """Each expert has a seed of its own, so the weights do not depend on the number of ranks."""
    std = getattr(model.config, "initializer_range", _USUAL_STD)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        local(tensor).fill_(torch.nan if tensor.is_floating_point() else 0)
    seeds, random = torch.Generator().manual_seed(seed), torch.Generator(runtime.device)
    for parameter in (p for module in expert_modules(model) for p in module.parameters()):
        mine, first = local(parameter), int(torch.randint(2**62, (), generator=seeds))
        for number, one in enumerate(mine, runtime.ep_rank * len(mine)):
            one.normal_(0, std, generator=random.manual_seed(first + number))
        vars(parameter)["_is_hf_initialized"] = True  # so that transformers leaves it alone
    torch.manual_seed(seed)
    model.init_weights()


def build(config: Config, runtime: Runtime, dtype: torch.dtype, *, folded: int = 1) -> Any:
    """The model in training mode, with its experts spread over the runtime's ranks.

    Args:
        folded: Keep only the experts that one of so many ranks would hold, and send every pick to
            one of them, as a mirror does. On a single rank that is the `local` baseline.
    """
    model = _skeleton(config.model, dtype)
    for module in _experts(model) if folded > 1 else ():
        count = len(module.down_proj) // folded
        for name, whole in list(module.named_parameters()):
            setattr(module, name, nn.Parameter(whole[:count]))
        module.register_forward_pre_hook(partial(_fold_picks, count), with_kwargs=True)
    parallelize(model, runtime, expert_dtype=config.model.expert_dtype)
    model.to_empty(device=runtime.device)
    _draw(model, runtime, config.train.seed)
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if local(tensor).isnan().any():
            raise _refusal(config.model, f"has a tensor that transformers does not draw: {name}")
    return model.train()


class ByteModel(nn.Module):
    """What `overlap train` trains: it takes bytes, and gives the logits of each one's successor."""

    def __init__(self, config: Config, runtime: Runtime, bytes_known: int) -> None:
        super().__init__()
        train = config.train
        if train.global_batch < (least := runtime.world_size * train.microbatches):
            raise ConfigError(
                f"train.global_batch: model.transformers needs a sequence for each micro-batch of "
                f"each rank, so at least {least}"
            )
        self.transformers = build(config, runtime, torch.float32)
        if self.transformers.config.vocab_size < bytes_known:
            raise ConfigError(f"model.vocab_size: the text's bytes need at least {bytes_known}")

    def forward(self, text: Tensor) -> Tensor:
        return self.transformers(input_ids=text).logits.float()
