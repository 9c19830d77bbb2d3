"""Every setting, with its default and its range. `config_file` reads them from YAML."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from overlap.config_errors import Conflict, SettingError, explain
from overlap.errors import ConfigError

MAX_CHUNKS = 64
MAX_EXPERTS = 4096
MAX_RANKS = 1024
#: The ranks that one token, or one expert's copies, can go to. Each gets a lane of a warp.
MAX_FANOUT = 32

#: Presets for a link, in GB/s each way for one GPU. None is measured here. DeepSeek-V3's report
#: gives those of the H800 and of the network; the others are four fifths of the nominal rate.
LINKS = {"pcie4": 25.0, "pcie5": 50.0, "400g": 50.0, "h800_nvlink": 160.0, "h100_nvlink": 360.0}

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "e4m3": "fp8",
    "copy-engines": "copy_engines",
    "copy engines": "copy_engines",
    "false": "off",  # what YAML 1.1 tools make of `off`
}


def _word(value: Any) -> Any:
    if not isinstance(value, str | bool | torch.dtype):
        return value
    word = str(value).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(word, word)


def _whole(value: Any) -> Any:
    """Accepts `1e3`. Refuses `True`, which Python takes for 1."""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}\.000", value.strip()):
        raise ValueError("must be written without a thousands point")
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


def _integer(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdigit() else value


def _auto_or(kind: Any, name: str = "integer", word: str = "auto") -> PlainValidator:
    """Unlike a union, it gives the errors of `kind` alone."""
    other = TypeAdapter(kind).validate_python

    def validate(value: Any) -> Any:
        if _word(value) == word:
            return word
        try:
            return other(value)
        except ValidationError as error:
            if error.errors()[0]["type"].endswith("_parsing"):
                raise ValueError(f"must be {word} or a valid {name}") from None
            raise

    return PlainValidator(validate)


def _rate(value: Any) -> Any:
    """A preset's name stands for its rate."""
    if not isinstance(value, str):
        return value
    name = re.sub(r"[\s-]+", "_", value.strip().lower())
    try:
        return LINKS[name] if name in LINKS else float(value)
    except ValueError:
        names = ", ".join(LINKS)
        raise ValueError(f"must be a number of GB/s or one of {names}") from None


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Word = BeforeValidator(_word)
Whole = Annotated[int, BeforeValidator(_whole)]
Rate = Annotated[float, BeforeValidator(_rate)]
Count = Annotated[Whole, Field(ge=1)]
#: `bf16` stands for the tokens' own dtype, whichever that is.
Precision = Annotated[Literal["bf16", "fp8"], Word]


class Section(BaseModel):
    """A part of the config."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check `values`. Raises a `SettingError` for the first that is wrong."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise explain(cls, error.errors()[0]) from None


#: The keys of `runtime:` that change how a step runs, but neither its work nor its link.
KNOBS = (
    "comm_sms",
    "partition",
    "schedule",
    "chunks",
    "mover",
    "bytes_in_flight",
    "confine_dense",
    "gemm",
    "gemm_tile",
)
#: Those that slow a mirror's links.
RATES = ("link_gb_s", "network_gb_s")
#: Those that a live runtime can change. The others would need new groups, buffers or weights.
CHANGEABLE = (*KNOBS, *RATES, "dispatch_dtype", "capacity_factor", "expert_grads")
#: The settings that make a mirror a single rank.
NO_MIRROR = dict.fromkeys(("mirror", "mirror_rank", *RATES))


class RuntimeConfig(Section):
    """The `runtime:` section, and the keywords of `Runtime`."""

    comm_sms: Annotated[int | Literal["auto"], _auto_or(Annotated[Whole, Field(ge=0)])] = "auto"
    partition: Annotated[Literal["green", "cap", "off"], Word] = "green"
    transport: Annotated[Literal["auto", "peer", "host", "collective"], Word] = "auto"
    network: Annotated[Literal["auto", "nccl", "kernels"], Word] = "auto"
    schedule: Annotated[Literal["paired", "chunked", "serial"], Word] = "paired"
    chunks: Annotated[int | Literal["auto"], _auto_or(Annotated[Count, Field(le=MAX_CHUNKS)])] = (
        "auto"
    )
    mover: Annotated[Literal["auto", "sms", "copy_engines"], Word] = "auto"
    bytes_in_flight: Annotated[Whole, Field(ge=0)] | None = None
    dispatch_dtype: Annotated[Literal["auto", "bf16", "fp8"], Word] = "auto"
    capacity_factor: Annotated[float, Field(ge=1)] | None = None
    spare_experts: Annotated[Whole, Field(ge=0, le=MAX_EXPERTS)] = 0
    confine_dense: Annotated[bool | Literal["auto"], _auto_or(bool, "boolean")] = "auto"
    ep_size: Count | None = None
    pp_size: Count | None = None
    ranks_per_node: Count | None = None
    mirror: Annotated[Count, Field(le=MAX_RANKS)] | None = None
    mirror_rank: (
        Annotated[
            int | Literal["busiest"], _auto_or(Annotated[Whole, Field(ge=0)], "rank", "busiest")
        ]
        | None
    ) = None
    link_gb_s: Annotated[Rate, Field(ge=1e-3)] | None = None
    network_gb_s: Annotated[Rate, Field(ge=1e-3)] | None = None
    kernels: Annotated[Literal["auto", "portable", "torch"], Word] = "auto"
    gemm: Annotated[Literal["auto", "torch"], Word] = "auto"
    gemm_tile: Annotated[Literal[128, 256], BeforeValidator(_integer)] = 256
    expert_grads: Annotated[Literal["mean", "sum"], Word] = "mean"
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 300.0
    device: str = "auto"

    @field_validator("device", mode="before")
    @classmethod
    def _known_device(cls, value: Any) -> str:
        name = str(value).strip().lower()
        kind, colon, index = name.partition(":")
        if name not in ("auto", "cpu") and (kind != "cuda" or (colon and not index.isdigit())):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.comm_sms == 0 and self.partition != "off" and self.mover != "copy_engines":
            raise Conflict(
                "comm_sms",
                "must be from 1 to two fewer than the GPU's SMs. To reserve none, use "
                "partition: off, or mover: copy_engines",
            )
        if self.mover == "copy_engines" and self.capacity_factor:
            raise Conflict(
                "mover",
                "the copy engines take their sizes from the host, so they rule out capacity_factor",
            )
        if self.mover == "copy_engines" and self.transport == "collective":
            raise Conflict("mover", "the copy engines need the peer or the host transport")
        if self.mirrored_nodes > 1:
            self._check_mirrored_nodes()
        elif self.network_gb_s:
            raise Conflict(
                "network_gb_s",
                "only a mirror's network can be slowed: set mirror, and a smaller ranks_per_node",
            )
        if self.link_gb_s and not self.mirror:
            raise Conflict("link_gb_s", "only a mirror's link can be slowed: set mirror too")
        if self.mirror and self.transport == "collective":
            raise Conflict("transport", "a mirror needs host or peer")
        if self.mirror_rank is not None:
            self._check_mirror_rank(self.mirror or 0)
        return self

    @property
    def mirrored_nodes(self) -> int:
        """Those of a mirror. Without one it is 1."""
        return -(-self.mirror // self.ranks_per_node) if self.mirror and self.ranks_per_node else 1

    @property
    def puts_by_kernels(self) -> bool:
        """Whether our kernels drive the hop between nodes, if there is one."""
        return self.network == "kernels" or self.mirrored_nodes > 1

    def _check_mirrored_nodes(self) -> None:
        if self.mirrored_nodes * (self.ranks_per_node or 0) != self.mirror:
            raise Conflict("ranks_per_node", f"must divide mirror, {self.mirror}")
        if self.network == "nccl":
            raise Conflict("network", "a mirror plays our kernels' hop between nodes, not NCCL's")
        if self.mirror_rank is not None:
            raise Conflict("mirror_rank", "needs a mirror of one node: unset ranks_per_node")

    def _check_mirror_rank(self, ranks: int) -> None:
        if not 1 < ranks <= MAX_FANOUT:
            raise Conflict("mirror_rank", f"needs a mirror of 2 to {MAX_FANOUT} ranks")
        if isinstance(self.mirror_rank, int) and self.mirror_rank >= ranks:
            raise Conflict("mirror_rank", f"must be busiest, or a rank from 0 to {ranks - 1}")
        if self.spare_experts >= ranks:
            raise Conflict("spare_experts", f"with mirror_rank it must be below mirror, {ranks}")

    def keywords(self, **changes: Any) -> dict[str, Any]:
        """For a `Runtime` with these settings, but for the changes."""
        return self.model_dump() | changes

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A live runtime's settings after the changes. Refuses a key that is not `CHANGEABLE`."""
        new = self.parse(self.keywords(**changes))
        for key in changes:
            if key not in CHANGEABLE and getattr(new, key) != getattr(self, key):
                problem = f"cannot change in a live runtime, where it is {getattr(self, key)}"
                raise SettingError((key,), f"{problem}. These can: {', '.join(CHANGEABLE)}")
        return new

    def packs_rows(self, fp8_experts: bool) -> bool:
        """Whether a dispatch to such experts is in FP8."""
        return fp8_experts if self.dispatch_dtype == "auto" else self.dispatch_dtype == "fp8"


class RouterConfig(Section):
    """The `router:` section, and the router's keywords of `MoE`."""

    scores: Annotated[Literal["softmax", "sigmoid"], Word] = "softmax"
    renormalize: bool = True
    scale: Annotated[float, Field(gt=0)] = 1.0
    groups: Count = 1
    top_groups: Count | None = None
    #: A group is ranked by the sum of this many of its best scores.
    group_score_top: Count = 2
    fp32_logits: bool = False
    balance_loss: Annotated[float, Field(ge=0)] = 0.0
    #: None means no bias; 0, one that stays as it was loaded.
    bias_step: Annotated[float, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_groups and self.top_groups > self.groups:
            raise Conflict("top_groups", f"must be at most groups, {self.groups}")
        return self

    def check_groups(self, experts: int, top_k: int) -> None:
        """Raise unless the groups suit such a layer."""
        groups, top_groups = self.groups, self.top_groups or self.groups
        if experts % groups or top_groups * (experts // groups) < top_k:
            raise ConfigError(
                f"groups must divide the {experts} experts, and the top_groups must hold "
                f"top_k of them: got {top_groups} of {groups} groups for top-{top_k}"
            )


class ExpertsConfig(Section):
    """The keywords that `MoE`, `parallelize` and `from_pretrained` have in common."""

    expert_dtype: Precision = "bf16"


class ModelConfig(ExpertsConfig):
    """The `model:` section: the MoE layer, and the transformer that `overlap train` puts it in."""

    #: A hub name or a folder. That model then takes the place of ours, with its own sizes.
    transformers: Annotated[str, Field(min_length=1)] | None = None
    #: For such a model; by default its own.
    vocab_size: Count | None = None
    hidden_size: Count = 128
    intermediate_size: Count = 128
    num_experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 8
    top_k: Count = 2
    shared_experts: Annotated[Whole, Field(ge=0)] = 0
    layers: Count = 2
    #: By default, as many as give each 64 channels.
    heads: Count | None = None
    #: `auto` is bf16 on a GPU and fp32 on a CPU.
    dtype: Annotated[Literal["auto", "bf16", "fp16", "fp32"], Word] = "auto"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.vocab_size and not self.transformers:
            raise Conflict("vocab_size", "is for model.transformers; our own model reads bytes")
        if self.top_k > self.num_experts:
            raise Conflict("top_k", f"must be at most num_experts, {self.num_experts}")
        if self.heads and self.hidden_size % self.heads:
            raise Conflict("heads", f"must divide hidden_size, {self.hidden_size}")
        return self

    def torch_dtype(self, device: torch.device) -> torch.dtype:
        """The dtype that the maths runs in."""
        return DTYPES.get(self.dtype, torch.bfloat16 if device.type == "cuda" else torch.float32)


class TrainConfig(Section):
    """The `train:` section."""

    steps: Count = 50
    global_batch: Count = 8
    seq_len: Count = 128
    lr: Annotated[float, Field(gt=0, le=1e6)] = 1e-3
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    text: str | None = None
    #: How many parts a rank's share of the batch is cut into.
    microbatches: Count = 1
    wrapper: Annotated[Literal["ddp", "fsdp"], Word] = "ddp"
    #: Steps from one checkpoint to the next; 0 writes none.
    save_every: Annotated[Whole, Field(ge=0)] = 0
    #: How many of the newest saves stay.
    keep: Count = 1
    save_in_background: bool = False
    #: This many steps in a row whose gradients are not finite end the run.
    max_skipped: Count = 5


Table = Annotated[
    Literal[
        "step",
        "blocks",
        "transfers",
        "lanes",
        "experts",
        "fp8",
        "host",
        "local",
        "links",
        "latency",
        "scaling",
        "transformers",
    ],
    Word,
]
Shape = Annotated[Literal["model", "dsv3", "qwen3", "mixtral", "fine"], Word]


class BenchConfig(Section):
    """The `bench:` section."""

    tables: Annotated[tuple[Table, ...], BeforeValidator(_several), Field(min_length=1)] = (
        "step",
        "transfers",
        "lanes",
    )
    tokens: Count = 8192
    #: The shapes of the experts table.
    shapes: Annotated[tuple[Shape, ...], BeforeValidator(_several)] = ("model",)
    #: How many times more the busiest expert is picked than the idlest.
    skew: Annotated[float, Field(ge=1)] = 1.0
    #: A recorded trace to replay, in place of random picks.
    routing: str | None = None
    routing_layer: Annotated[Whole, Field(ge=0)] = 0
    rounds: Count = 7
    #: How long each variant runs in each round.
    seconds: Annotated[float, Field(ge=0)] = 0.15


class TuneConfig(Section):
    """The `tune:` section."""

    seconds: Annotated[float, Field(gt=0)] = 120.0


#: GB/s each way, inside a node and between nodes.
_PRESETS = {gpu: (LINKS[f"{gpu}_nvlink"], LINKS["400g"]) for gpu in ("h800", "h100")}


class ClusterConfig(Section):
    """The `cluster:` section: a cluster for which a sweep's report predicts the traffic."""

    nodes: Annotated[Count, Field(le=MAX_RANKS)] | None = None
    gpus_per_node: Annotated[Count, Field(le=MAX_RANKS)] = 8
    preset: Annotated[Literal["h800", "h100"], Word] = "h800"
    node_gb_s: Annotated[Rate, Field(gt=0)] | None = None
    network_gb_s: Annotated[Rate, Field(gt=0)] | None = None

    @property
    def node_rate(self) -> float:
        """GB/s: the one given, or the preset's."""
        return self.node_gb_s or _PRESETS[self.preset][0]

    @property
    def network_rate(self) -> float:
        """The same between nodes."""
        return self.network_gb_s or _PRESETS[self.preset][1]


class Config(Section):
    """A whole config file."""

    model: ModelConfig = ModelConfig()
    router: RouterConfig = RouterConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    train: TrainConfig = TrainConfig()
    bench: BenchConfig = BenchConfig()
    tune: TuneConfig = TuneConfig()
    cluster: ClusterConfig = ClusterConfig()
    #: Dotted keys with their values. `overlap sweep` and `bench` run every combination.
    sweep: dict[str, list[Any]] = {}

    def values_of(self, keys: Iterable[str]) -> dict[str, Any]:
        """Those of some dotted keys, as JSON has them."""
        values = self.model_dump(mode="json")
        return {key: values[key.partition(".")[0]][key.partition(".")[2]] for key in keys}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some dotted keys, such as `runtime.chunks`, changed."""
        values = self.model_dump()
        for key, value in changes.items():
            section, _, name = key.partition(".")
            values.setdefault(section, {})[name] = value
        return self.parse(values)
