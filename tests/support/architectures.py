"""A tiny random model of each of transformers' causal language models."""

import functools
import inspect

import pytest
import torch
import transformers
from transformers.configuration_utils import ALLOWED_LAYER_TYPES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.models import batch

CAUSAL_LMS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 20_000_000

# Every architecture gets the same sizes, under whichever names it has, and so the same kernels.
_NAMES_BY_VALUE = {
    128: """vocab_size vocab_size_per_layer_input max_position_embeddings n_positions
        max_target_positions max_seq_len""",
    64: """hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size lru_width attention_hidden_size
        intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner d_inner
        dff dim_ff d_ff dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size
        adapter_in_dim adapter_out_dim""",
    32: "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input",
    16: """head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim d_head dim_head
        kv_channels index_head_dim indexer_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_state ssm_state_size state_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size index_topk
        attention_chunk_size""",
    5: "sliding_window sliding_window_size attention_window_size",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads
        linear_num_value_heads linear_num_key_heads linear_num_heads index_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        index_block_size indexer_n_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_decoder_layers num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk
        attn_layer_period moe_k top_k_experts index_topk_blocks o_groups full_attention_interval""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id eos_token_id
        decoder_start_token_id n_shared_experts attn_layer_offset indexer_kv_heads""",
    0: "pad_token_id num_kv_shared_layers",
    # Weights are wide enough for attention to be far from uniform, so that a wrong mask shows.
    0.2: "initializer_range init_std",
}
_TINY = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_num_heads": 8}
_TINY |= _MAMBA | {"mamba_head_dim": 16, "is_decoder": True}

# What is tried in turn, on top of those. Latent attention wants a key head for each query head.
_RETRIES = [{}, {"num_key_value_heads": 4, "head_dim": 8}, {"num_key_value_heads": 4}]
_SPARSE = "indexed_attention" if "indexed_attention" in ALLOWED_LAYER_TYPES else "minimax_m3_sparse"
_GEMMA4 = {"global_head_dim": 16}
_QWEN4 = {"indexer_budget": 8, "indexer_compress_ratio": 2}
# For the rest to build, or to have attention at all. These need not be arguments of the class.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", _SPARSE]},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"]},
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _QWEN4),
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(kind, retry, special):
    """Keywords for a class of config."""
    default, names = vars(kind()), inspect.signature(kind.__init__).parameters
    settings = {
        name: value
        for name, value in (_TINY | retry).items()
        if name in names and not isinstance(default.get(name), (list, tuple))
    }
    for name in {"layer_types", "mlp_layer_types", "layers_block_type"} & names.keys():
        if len(set(types := default.get(name) or ())) > 1:  # one layer of each kind
            settings[name] = [next(x for x in types if x != types[-1]), types[-1]]
    for name in kind.sub_configs:
        if isinstance(part := default.get(name), transformers.PreTrainedConfig):
            inherited = special if name == "text_config" else {}
            settings[name] = _settings(type(part), retry, inherited)
            settings[name]["model_type"] = part.model_type
    return settings | special


def tiny_config(name, retry=None, **changes):
    kind = transformers.CONFIG_MAPPING[name]
    return kind(**_settings(kind, retry or {}, _SPECIAL.get(name, {}) | changes))


def _build(name, retry, attention=None):
    config = tiny_config(name, retry)
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def builder(name):
    """A function from an attention implementation to the model. Skips if no tiny config runs."""
    if name not in CAUSAL_LMS:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    for retry in _RETRIES:
        build = functools.partial(_build, name, retry)
        try:
            with torch.device("meta"):
                assert build().num_parameters() <= MAX_PARAMETERS, "too many parameters"
            with torch.no_grad():
                assert build()(**batch(), use_cache=False).logits.isfinite().all()
        except Exception as error:
            reason = repr(error)[:200]
        else:
            return build
    return pytest.skip(f"no tiny config runs: {reason}")
