"""Small random models of the families that have more than plain attention and a dense MLP."""

from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support.models import SHAPE, save_config, save_model

WINDOW = 12
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "mistral": {"sliding_window": WINDOW},
    "ministral": ALTERNATING,
    "olmo3": ALTERNATING,
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": ALTERNATING | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16},
    "gemma4_text": {
        "sliding_window": WINDOW,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 8,
        "initializer_range": 0.05,
    },
    "gpt_oss": ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "attn_temperature_tuning": False,
        "moe_layers": [],
        "intermediate_size_mlp": 96,
    },
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | {"mlp_only_layers": [0, 1, 2]},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "mlp", "attention", "mamba"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
    # Its keys are wider than its values.
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "first_k_dense_replace": 2,
    },
}

GROUPED = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2_moe": FAMILIES["lfm2"] | EXPERTS | {"num_dense_layers": 1},
    "nemotron_h": FAMILIES["nemotron_h"]
    | GROUPED
    | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "moe_shared_expert_intermediate_size": 16},
    "granitemoehybrid": FAMILIES["granitemoehybrid"]
    | {"num_local_experts": 8, "shared_intermediate_size": 16},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": FAMILIES["gpt_oss"] | {"num_local_experts": 8},
    "glm4_moe": GROUPED,
    "deepseek_v3": FAMILIES["deepseek_v3"] | GROUPED,
    "gemma4_text": FAMILIES["gemma4_text"]
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16},
}
"""Each family's router."""

PLAIN = {
    "mamba": {},
    "bloom": {"num_key_value_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 8},
    "rwkv": {},
    "llama4_text": FAMILIES["llama4_text"] | {"attn_temperature_tuning": True, "floor_scale": 20},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "window_size": 20,
        "max_position_embeddings": 512,
    },
}
"""Models that take the plain path. In the last two, packing would go wrong only after 20 tokens."""

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 16, "patch_size": 4}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
WRAPPERS = {
    "qwen3_5": {"text_config": DELTA_NET, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"text_config": MIXTURES["qwen3_5_moe_text"], "vision_config": QWEN_TOWER},
    "gemma3": {
        "text_config": FAMILIES["gemma3_text"] | {"final_logit_softcapping": None},
        "vision_config": TOWER | PATCHES,
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": FAMILIES["gemma4_text"] | {"final_logit_softcapping": 3.0},
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    },
    "mistral3": {
        "text_config": FAMILIES["mistral"] | {"model_type": "mistral"},
        "vision_config": TOWER | PATCHES | {"model_type": "pixtral"},
        "image_token_index": 1,
    },
    "idefics3": {"text_config": {"model_type": "llama"}, "vision_config": TOWER | PATCHES, "pad_token_id": 0},
}
"""Checkpoints that hold a vision tower beside their text model. SmolVLM is an Idefics3."""


def save_wrapper(folder, kind, **settings):
    text_config = SHAPE | WRAPPERS[kind]["text_config"] | settings
    save_config(folder, AutoConfig.for_model(kind, **WRAPPERS[kind] | {"text_config": text_config}))
    if kind == "gemma3":  # the names of the published files
        weights = load_file(folder / "model.safetensors")
        renamed = {
            name.replace("vision_tower.", "vision_tower.vision_model."): weights[name].clone()
            for name in weights
        }
        save_file(renamed, folder / "model.safetensors")
    return folder


def save_family(folder, kind, **settings):
    return save_model(folder, kind, **FAMILIES[kind] | settings)
