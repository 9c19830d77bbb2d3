"""Small runs of transformers' and TRL's trainers, stock or adapted."""

import os
import random

import tokenizers
import torch
import transformers

import overlap
from overlap.runtime.sharding import whole
from tests.integrations.families import stock
from tests.ranks import shared_runtime

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 64))]


def save_model(folder, family="qwen3_moe"):
    """With a tokenizer that knows `WORDS`."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), WORDS, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    stock(family).save_pretrained(folder)
    return folder


def rows(kind, count=32):
    """Of unequal lengths, so that no two micro-batches have as many labels."""
    import datasets

    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS[3:], k=draw.randint(2, 9))) + " "

    def labelled():
        ids, hidden = draw.choices(range(3, 64), k=12), draw.randint(1, 10)
        return {"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]}

    make = {
        "plain": labelled,
        "sft": lambda: {"prompt": text(), "completion": text()},
        "dpo": lambda: {"prompt": text(), "chosen": text(), "rejected": text()},
        "grpo": lambda: {"prompt": text()},
    }[kind]
    return datasets.Dataset.from_list([make() for _ in range(count)])


def classes(kind):
    if kind == "plain":
        return transformers.Trainer, transformers.TrainingArguments
    import trl

    return getattr(trl, f"{kind.upper()}Trainer"), getattr(trl, f"{kind.upper()}Config")


def make_trainer(kind, folder, out, wrapper, settings, extras=None, subclass=None, **arguments):
    """`wrapper` is "stock" for an unconverted model under accelerate's DDP."""
    os.environ["OMP_NUM_THREADS"] = "1"  # or accelerate starts a thread for each core
    runtime = shared_runtime(**settings)
    if runtime.device.type == "cuda":  # accelerate takes it for the GPU, which ranks may share
        os.environ["LOCAL_RANK"] = str(runtime.device.index)
    trainer_class, arguments_class = classes(kind)
    trainer_class = subclass(trainer_class) if subclass else trainer_class
    dtype = arguments.pop("dtype", torch.float32)
    defaults = {
        "use_cpu": runtime.device.type == "cpu",
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": 4 // runtime.world_size,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # or rounding would decide the sign of a step
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **({"fsdp": True} if wrapper == "fsdp" else {}),
    }
    args = arguments_class(str(out), **defaults | arguments)
    if wrapper == "stock":
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(folder, dtype=dtype, experts_implementation="eager")
    else:
        model = overlap.from_pretrained(folder, runtime, dtype=dtype)
        trainer_class = overlap.adapt_trainer(trainer_class)
    torch.manual_seed(0)  # for PEFT's adapters
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = {"train_dataset": rows(kind), "processing_class": tokenizer, **(extras or {})}
    trainer = trainer_class(model=model, args=args, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(model):
    """Its weights, whole and in PEFT's shapes."""
    state = {name: whole(value).cpu().clone() for name, value in model.state_dict().items()}
    return {name: v.flatten(1) if ".lora_B." in name else v for name, v in state.items()}


def logged(trainer, *keys):
    history = trainer.state.log_history
    return [[float(entry[key]) for entry in history if key in entry] for key in keys]
