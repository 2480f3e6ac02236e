"""Where mlx-lm's checkpoint of an architecture differs from the one that its authors published."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Dialect(NamedTuple):
    renamings: Mapping[str, str] = {}  # regular expressions, applied in turn
    shifted_norms: str = "(?!)"  # matches the gains that are stored with 1 added
    moves_channels: bool = True  # whether a convolution's weight has its inputs last
    aliases: Mapping[str, str] = {}  # in config.json: the name that mlx-lm reads, and ours


_AS_EXPERTS = Dialect({r"\.switch_mlp\.": ".experts."})
_GPT = Dialect({r"^transformer\.": "model."}, aliases={"n_ctx": "n_positions"})
_QWEN3_NEXT = Dialect(
    shifted_norms=r"(\.(input|post_attention)_layernorm|model\.norm|\.[qk]_norm)\.weight$"
)

_DIALECTS = {
    **dict.fromkeys(("afmoe", "dots1", "gpt_oss", "llama4_text"), _AS_EXPERTS),
    **dict.fromkeys(("gpt2", "gptj"), _GPT),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_NEXT),
    # mlx-lm folds this model's multipliers into its weights, and tells by the convolutions whether
    # it has. With those as they were, neither library takes the other's weights for its own.
    "falcon_h1": Dialect(moves_channels=False),
    "gemma4_text": Dialect({r"\.switch_mlp\.": ".experts.switch_glu."}),
    "gpt_neox": Dialect(
        {r"^gpt_neox\.layers\.": "h.", r"^gpt_neox\.": "", "^": "model."},
        aliases={"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"},
    ),
    "laguna": Dialect(
        {r"\.gate\.weight$": ".gate.proj.weight", r"\.experts\.e_score": ".gate.e_score"}
    ),
    "lfm2_moe": Dialect(
        {r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj."}
    ),
}
_PERIODS = {
    "sliding_attention": "sliding_window_pattern",
    "linear_attention": "full_attention_interval",
}


def dialect_of(config: Any) -> Dialect:
    return _DIALECTS.get(config.get_text_config().model_type, Dialect())


def older_settings(config: Any) -> dict[str, Any]:
    """What mlx-lm reads from config.json under names that transformers no longer writes.

    Without `rope_theta`, for one, it would take a default and say nothing.
    """
    found = _rope_settings(config) | _layer_settings(config)
    known = vars(config) | found
    aliases = config.attribute_map | dict(dialect_of(config).aliases)
    return found | {alias: known[name] for alias, name in aliases.items() if name in known}


def _rope_settings(config: Any) -> dict[str, Any]:
    found = {}
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type == "gemma3_text":
        found["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if config.model_type in ("gemma3_text", "olmo3"):
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        found |= {x: rope[x] for x in ("rope_theta", "partial_rotary_factor") if x in rope}
        found["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return found


def _layer_settings(config: Any) -> dict[str, Any]:
    """Of a model in which only some layers have full attention."""
    kinds = [*(getattr(config, "layer_types", None) or ())]
    if "full_attention" not in kinds:
        return {}
    found, first = {}, kinds.index("full_attention")
    if (period := _PERIODS.get(kinds[0])) and getattr(config, period, None) is None:
        found[period] = first + 1
    if config.model_type == "gemma4_text" and hasattr(config, "per_layer_config"):
        found["global_head_dim"] = config.per_layer_config[first].head_dim
        found["num_global_key_value_heads"] = config.per_layer_config[first].num_key_value_heads
    return found
