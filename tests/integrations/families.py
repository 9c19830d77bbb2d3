"""Tiny models of transformers' MoE families."""

import torch
import transformers

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 16}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 16},
    "qwen3_moe": QWEN,
    "olmoe": {"num_experts": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "granitemoe": {"num_local_experts": 8, "tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "llama4_text": {"num_local_experts": 8, "head_dim": 16, "intermediate_size_mlp": 16},
}
TEXT = torch.randint(3, 64, (4, 12), generator=torch.Generator().manual_seed(0))


def stock(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def mine(tensor, runtime):
    return tensor.chunk(runtime.world_size)[runtime.rank].to(runtime.device)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-5, check_device=False)
