"""The real megatron-core on ranks of its own. On a CPU, its few calls of CUDA are stubbed."""

import contextlib
import functools
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from overlap import deep_ep
from overlap.patching import around
from tests.ranks import shared_runtime


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.record_stream):
            return args[0]
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs)


def stub_cuda():
    stream = mock.MagicMock()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = lambda *_, **__: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.synchronize = lambda *_: None
    OnCpu().__enter__()

    def with_lists(original, *args, **kwargs):  # the sizes become such on leaving a GPU
        sizes = {k: v.tolist() for k, v in kwargs.items() if "sizes" in k and torch.is_tensor(v)}
        return original(*args, **kwargs | sizes)

    around(dist, "all_to_all_single", with_lists)


@functools.cache
def start(device):
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")  # Megatron would compile its activations
    shared_runtime(device=device)  # it lets NCCL's ranks share a GPU
    deep_ep.install()
    import megatron.core.models.gpt  # noqa: F401

    if device == "cpu":
        stub_cuda()


@contextlib.contextmanager
def layout(device, **sizes):
    start(device)
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(expert_tensor_parallel_size=1, **sizes)
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        else:  # recomputation and attention use the GPU's generators
            stack.enter_context(mock.patch.object(tensor_parallel, "get_cuda_rng_tracker"))
            for name in ("_get_all_rng_states", "_set_all_rng_states"):
                stack.enter_context(mock.patch.object(tensor_parallel.random, name, lambda *_: ()))
        yield parallel_state
    parallel_state.destroy_model_parallel()


def config_of(device, **changes):
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    dtype = changes.pop("dtype", torch.bfloat16 if device == "cuda" else torch.float32)
    usual = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_moe_experts": 8,
        "moe_ffn_hidden_size": 32,
        "moe_router_topk": 3,
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": 0.01,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "alltoall",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "init_method_std": 0.2,
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": 1,
    }
    return TransformerConfig(**usual | changes)


def layer_of(device, seed=0, **changes):
    """With the stock experts. Each rank has others."""
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer.spec_utils import build_module

    config = config_of(device, **changes)
    spec = get_moe_module_spec(False, config.num_moe_experts, False)
    torch.manual_seed(seed)
    layer = build_module(spec, config=config) if hasattr(spec, "module") else spec(config=config)
    layer.set_layer_number(1)
    from megatron.core import parallel_state

    torch.manual_seed(100 * seed + 1 + parallel_state.get_expert_model_parallel_rank())
    for parameter in layer.experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer.to(device)


def by_stack(layer, value):
    """`value(parameter)` under the adapted layer's names, whichever experts this one has."""
    stacks = {}
    for name, parameter in layer.named_parameters():
        if name.startswith("experts.local_experts."):
            stacks.setdefault("experts." + name.split(".", 3)[3], []).append(value(parameter))
        else:
            stacks[name] = value(parameter)
    return {k: torch.stack(v) if isinstance(v, list) else v for k, v in stacks.items()}


def batch(layer, step=0):
    """Ranks have different numbers of tokens."""
    generator, config = torch.Generator().manual_seed(10 * step + dist.get_rank()), layer.config
    shape = (2, 24 + 4 * dist.get_rank() * (config.tensor_model_parallel_size == 1), 2, 64)
    return torch.randn(shape, generator=generator).to(
        layer.router.weight.device, config.params_dtype
    )


def results(layer):
    """The output and every gradient."""
    x, grad = batch(layer)
    y, bias = layer(x.requires_grad_())
    assert bias is None
    y.backward(grad)
    return {"y": y.detach(), "x": x.grad, **by_stack(layer, lambda parameter: parameter.grad)}


def worst_error(got, want):
    """Of any row, as a share of the rows' mean norm. It must be within the dtype's rounding."""
    assert got.keys() == want.keys()
    errors = {}
    for name, right in want.items():
        assert got[name].shape == right.shape and right.any(), name
        error = (got[name].float() - right.float()).norm(dim=-1).max()
        errors[name] = (error / right.float().norm(dim=-1).mean()).item()
    assert max(errors.values()) < (1e-5 if want["x"].dtype == torch.float32 else 0.1), errors
    return max(errors.values())
