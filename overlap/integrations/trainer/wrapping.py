"""Our DDP or FSDP2 in place of accelerate's, as the training arguments say."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from overlap.distributed.rendezvous import environment
from overlap.errors import ConfigError
from overlap.integrations.ddp import replicate
from overlap.integrations.frameworks import adapt_frameworks
from overlap.integrations.fsdp import fully_shard
from overlap.integrations.hf.convert import runtime_of
from overlap.integrations.optim import clip_grad_norm_
from overlap.integrations.trainer.part import TrainerPart
from overlap.integrations.wrapped import is_wrapped, refuse_a_mirror, reshard
from overlap.patching import changed
from overlap.runtime import Runtime
from overlap.runtime.sharding import expert_modules

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def _refuse_unsupported(args: Any, runtime: Runtime) -> None:
    several = runtime.world_size > 1
    refusals = {
        "DeepSpeed is not supported: take it out, and set fsdp=True to shard the dense layers": (
            args.deepspeed or args.deepspeed_plugin or _is_set("ACCELERATE_USE_DEEPSPEED")
        ),
        "parallelism_config is not supported: the runtime lays out the ranks": (
            args.parallelism_config is not None or _is_set("ACCELERATE_USE_PARALLELISM_CONFIG")
        ),
        "Trainer cannot run a pipeline: give the runtime no pp_size": runtime.pp_size > 1,
        f"Trainer would copy the model to {args.n_gpu} GPUs in one process: start one for each "
        "with torchrun, or choose one with CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        f"the runtime has {runtime.world_size} rank(s) on {runtime.device}, but the arguments say "
        f"{args.world_size} on {args.device}. On CPUs, set use_cpu=True": (
            args.world_size != runtime.world_size or args.device.type != runtime.device.type
        ),
        "auto_find_batch_size is not supported: the ranks cannot go on after one has run out of "
        "memory": several and args.auto_find_batch_size,
        "save_on_each_node is not supported: the ranks save to one shared folder": (
            several and args.save_on_each_node
        ),
        "use_vllm is not supported: TRL would send vLLM one rank's experts": (
            several and getattr(args, "use_vllm", False)
        ),
        "use_transformers_continuous_batching is not supported: the ranks would make unequal "
        "numbers of forward passes": (
            runtime.ep_size > 1 and getattr(args, "use_transformers_continuous_batching", False)
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise ConfigError(message)


def _fsdp_settings(args: Any) -> Any:
    """accelerate's record of them, from the arguments or from `accelerate launch`; or None."""
    from accelerate.utils import FullyShardedDataParallelPlugin

    if not args.fsdp and not _is_set("ACCELERATE_USE_FSDP"):
        return None
    given = args.fsdp_plugin_args or {}
    version = given.get("fsdp_version") if args.fsdp else os.environ.get("FSDP_VERSION")
    if str(version) != "2":
        raise ConfigError("only FSDP2 is supported: set the version in the FSDP config to 2")
    return FullyShardedDataParallelPlugin(**given)


def _trained_in_16_bits(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad and p.dtype != torch.float32]


def _keep_master_weights(model: nn.Module) -> None:
    """Under FSDP2 with mixed precision, accelerate trains the weights in fp32."""
    for parameter in _trained_in_16_bits(model):
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().float()))


def _warn_of_no_master_weights(model: Any) -> None:
    """FSDP2 cannot change the dtype of weights that it has sharded."""
    if _trained_in_16_bits(model):
        warnings.warn(
            "the model is sharded already, so its weights are trained in 16 bits, where small "
            "updates are rounded away. To train them in fp32, load it with dtype=torch.float32 and "
            'fully_shard={"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}',
            stacklevel=1,
        )


def _refuse_full_eval(args: Any, mixed_precision: str) -> None:
    """It casts the model, while FSDP2 goes on gathering in the dtype of its first call."""
    for name in _DTYPES:
        if getattr(args, f"{name}_full_eval") and mixed_precision != name:
            raise ConfigError(f"under fsdp, {name}_full_eval needs {name}=True too")


def _refuse_adafactor(optimizer: torch.optim.Optimizer) -> None:
    """transformers' own keeps its row and column means in plain tensors."""
    from transformers.optimization import Adafactor

    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if isinstance(optimizer, Adafactor) and any(isinstance(p, DTensor) for p in parameters):
        raise ConfigError(
            "transformers' Adafactor cannot step weights that are spread over the ranks. In place "
            'of optim="adafactor", give the trainer '
            'optimizer_cls_and_kwargs=(torch.optim.Adafactor, {"lr": ...})'
        )


class Wrapping(TrainerPart):
    """accelerate never learns of FSDP, so it and TRL treat both wrappers as they do DDP."""

    def create_accelerator_and_postprocess(self) -> None:
        """`Trainer.__init__` calls it first."""
        if self.model is not None:  # else `model_init` is still to make it
            _refuse_unsupported(self.args, runtime_of(self.model))
        adapt_frameworks()
        self._fsdp = _fsdp_settings(self.args)
        if self._fsdp is not None and self._fsdp.activation_checkpointing:
            # transformers has renamed the argument.
            self.args.gradient_checkpointing = self.args.activation_checkpointing = True
        with (
            changed([(self.args, "fsdp_plugin_args", None)]),
            environment({"ACCELERATE_USE_FSDP": "false"}),
        ):
            super().create_accelerator_and_postprocess()
        if self._fsdp is not None:
            precision = self.accelerator.mixed_precision
            _refuse_full_eval(self.args, precision)
            if precision in _DTYPES and isinstance(self.model, FSDPModule):
                _warn_of_no_master_weights(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Check the model that it makes."""
        model = super().call_model_init(trial)
        _refuse_unsupported(self.args, runtime_of(model))
        return model

    def _shard(self) -> None:
        """Apply FSDP2 if it is asked for, and has not been applied."""
        model, options = self.model, dict[str, Any]()
        if self._fsdp is not None and not isinstance(model, FSDPModule):
            if dtype := _DTYPES.get(self.accelerator.mixed_precision):
                options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32)
                _keep_master_weights(model)
            if isinstance(self._fsdp.cpu_offload, CPUOffloadPolicy):
                options["offload_policy"] = self._fsdp.cpu_offload
            if not self._fsdp.reshard_after_forward:
                options["reshard_after_forward"] = False
            names = {parameter: name for name, parameter in model.named_parameters()}
            fully_shard(model, runtime_of(model), **options)
            for group in self.optimizer.param_groups if self.optimizer else ():
                group["params"] = [
                    model.get_parameter(names[p]) if p in names else p for p in group["params"]
                ]
        reference: Any = getattr(self, "ref_model", None)
        converted = isinstance(reference, nn.Module) and expert_modules(reference)
        if isinstance(model, FSDPModule) and converted and not is_wrapped(reference):
            options["reshard_after_forward"] = True
            fully_shard(reference, runtime_of(reference), **options)
        reshard(model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """FSDP2 replaces the parameters, so it comes first."""
        from transformers import trainer

        self._shard()
        # Newer releases make a group for each mesh. A checkpoint would then fit only one layout.
        with changed([(trainer, "has_mixed_dtensor", lambda _: False)]):
            optimizer = super().create_optimizer(*args, **kwargs)
        _refuse_adafactor(optimizer)
        return optimizer

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._shard()  # or a checkpoint's fp32 weights would be rounded to the model's 16 bits
        super()._load_from_checkpoint(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        if training and self.args.save_strategy != "no":  # now, and not after the training
            refuse_a_mirror(model, ': set save_strategy="no"')
        self._shard()
        if not training or is_wrapped(model):
            return model
        ddp = self.accelerator.ddp_handler
        wrapper = replicate(model, runtime_of(model), **ddp.to_kwargs())
        ddp.register_comm_hook(wrapper)
        return self.accelerator.prepare_model(wrapper)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Callbacks that follow it expect the model's own parameters."""
        # Seq2SeqTrainer would otherwise pass synced_gpus=False.
        getattr(self, "_gen_kwargs", {}).setdefault("synced_gpus", None)
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            reshard(self.model)

    def _clip(self, model: nn.Module, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), max_norm)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self._clip(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip(model, torch.inf) if grad_norm is None else grad_norm
