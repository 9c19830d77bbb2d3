"""Supervised fine-tuning with TRL. It takes `trl sft`'s options for one dataset, also from YAML.

    torchrun --nproc-per-node gpu launch/sft.py --output_dir OUT \\
        --model_name_or_path ibm-granite/granite-3.1-1b-a400m-instruct --dataset_name DATA \\
        --dtype bfloat16 --gradient_accumulation_steps 4 --use_peft \\
        --lora_target_modules all-linear --lora_target_parameters gate_up_proj down_proj

DATA is a dataset's name, or a folder with train.jsonl. Add --fsdp to shard the dense layers too,
and --use_cpu on CPUs. Stock transformers opens OUT.
"""

import trl
from datasets import load_dataset
from transformers import AutoProcessor

import overlap


def main(data: trl.ScriptArguments, args: trl.SFTConfig, source: trl.ModelConfig) -> None:
    runtime = overlap.Runtime(device=args.device.type)
    options = {
        "revision": source.model_revision,
        "dtype": source.dtype,
        "attn_implementation": source.attn_implementation,
        "quantization_config": trl.get_quantization_config(source),
        **(args.model_init_kwargs or {}),
    }
    args.model_init_kwargs = None  # or TRL warns that they are ignored
    model = overlap.from_pretrained(source.model_name_or_path, runtime, **options)
    processor = None  # TRL would load that of the main revision
    if (revision := options["revision"]) != "main":
        processor = AutoProcessor.from_pretrained(source.model_name_or_path, revision=revision)
    splits = load_dataset(data.dataset_name, data.dataset_config, streaming=data.dataset_streaming)
    trainer = overlap.adapt_trainer(trl.SFTTrainer)(
        model=model,
        args=args,
        train_dataset=splits[data.dataset_train_split],
        eval_dataset=splits[data.dataset_test_split] if args.eval_strategy != "no" else None,
        processing_class=processor,
        peft_config=trl.get_peft_config(source),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    parser = trl.TrlParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig))
    parser.set_defaults(lora_dropout=0.0)  # TRL's is 0.05, which PEFT refuses on the experts
    main(*parser.parse_args_and_config())
