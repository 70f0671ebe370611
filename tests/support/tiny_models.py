"""A tiny random model of any architecture in `transformers`, and inputs for it."""

import inspect

from support import peer

torch, transformers = peer("torch"), peer("transformers")

TOKENS = 12
MOST_PARAMETERS = 16_000_000
# Each small size, and the names that configurations give it.
_SIZES = {
    1: "num_experts_per_tok n_group topk_group n_groups mamba_n_groups n_shared_experts moe_topk "
    "first_k_dense_replace moe_k num_codebooks",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_key_value_heads index_n_heads "
    "linear_num_key_heads linear_num_value_heads o_groups",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "rotary_dim",
    5: "sliding_window",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size mamba_chunk_size chunk_size "
    "mamba_n_heads mamba_num_heads index_topk",
    16: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim "
    "global_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head "
    "hidden_size_per_layer_input kv_channels",
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "intermediate_size ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size "
    "projection_dim out_hidden_size pooler_hidden_size "
    "text_hidden_size max_source_positions",
    128: "mamba_d_ssm unpadded_vocab_size vocab_size vocab_size_per_layer_input "
    "decoder_vocab_size entity_vocab_size",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_OFTEN_UNSET = [
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "vocab_size",
]
# The ways to ask a hybrid for one recurrent layer and then one that attends.
_HYBRIDS = {
    "attn_layer_indices": [1],
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "full_attn_idxs": [1],
    "attention_types": [[["global", "local"], 1]],
    "block_types": ["recurrent", "attention"],
}
_RECURRENT_LAYER = {"lfm2_moe": "conv", "granitemoehybrid": "linear_attention"}


def _is_number(value):
    return isinstance(value, int) and not isinstance(value, bool)


def _shrunk(config, **insisted):
    """The same kind of configuration with small sizes, from which it derives the rest anew."""
    stored = vars(config)
    changes = {name: SMALL[name] for name in SMALL if _is_number(stored.get(name))}
    changes |= {name: SMALL[name] for name in _OFTEN_UNSET if name in stored}
    if stored.get("num_key_value_heads") == stored.get("num_attention_heads"):
        changes["num_key_value_heads"] = SMALL["num_attention_heads"]
    changes |= {name: value for name, value in _HYBRIDS.items() if name in stored}
    if "kv_lora_rank" in changes:  # latent attention rotates only a part of each head
        changes |= {"head_dim": SMALL["qk_rope_head_dim"], "num_key_value_heads": 4}
    if isinstance(stored.get("num_heads"), list | tuple):  # Swin's kin, with heads for each stage
        changes["embed_dim"] = 12
    has_mrope = "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())
    layers = stored.get("num_hidden_layers")
    for name, value in stored.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value)
        elif name == "rope_parameters" and value and (has_mrope or "mrope_section" in value):
            changes[name] = value | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
        elif name == "image_size" and _is_number(value) and value > 512:
            changes[name] = 224
        elif name == "pad_token_id" and value is None:
            changes[name] = 0
        elif name.endswith(("token_id", "token_index")) and _is_number(value) and value > 127:
            changes[name] = 0 if name.startswith("pad") else 100 + value % 28
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            # One layer of each of two kinds, with an attending one last if there is one.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            changes[name] = [kinds[0], kinds[-1]]
    if config.model_type in _RECURRENT_LAYER:
        changes["layer_types"] = [_RECURRENT_LAYER[config.model_type], "full_attention"]
    accepted = inspect.signature(type(config)).parameters
    changes = {name: value for name, value in changes.items() if name in accepted}
    return type(config)(**changes | insisted)


def tiny_model(model_class, backend, **changes):
    """The same weights for every back end. They are large enough that attention is not uniform."""
    config = _shrunk(model_class.config_class(), **changes)
    with torch.device("meta"):
        count = model_class._from_config(config, attn_implementation="eager").num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(
        _shrunk(model_class.config_class(), **changes), attn_implementation=backend
    )
    for parameter in model.float().requires_grad_(False).parameters():
        if parameter.is_floating_point():
            spread = 0.1 if parameter.ndim < 2 else parameter[0].numel() ** -0.5
            parameter += spread * torch.randn_like(parameter)
    return model.eval()


def _images(config):
    size = getattr(config, "image_size", None) or 64
    shape = (size, size) if _is_number(size) else tuple(size)
    return torch.randn(2, getattr(config, "num_channels", 3), *shape)


def batches(model):
    """Keyword arguments for the model, by name: for text, without padding and with it."""
    torch.manual_seed(1)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values" and "input_ids" not in accepted:
        return {"image": {"pixel_values": _images(config)}}
    tokens = torch.randint(4, 97, (2, TOKENS))
    inputs = {"input_ids": tokens}
    if model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(2, TOKENS * 320)}
    elif model.main_input_name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 0)  # Whisper's kin fix the length
        bins = getattr(config, "num_mel_bins", 80)
        inputs = {"input_features": torch.randn((2, bins, frames) if frames else (2, 64, bins))}
    length = next(iter(inputs.values())).shape[1]
    if "return_loss" in accepted and "pixel_values" in accepted:  # two encoders, as in CLIP
        inputs["pixel_values"] = _images(config.vision_config)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens[:, :7] + 1
    found = {"unpadded": inputs}
    for side, padded in {"right": slice(-length // 3, None), "left": slice(length // 3)}.items():
        mask = torch.ones(2, length, dtype=torch.long)
        mask[1, padded] = 0
        found[f"padded on the {side}"] = inputs | {"attention_mask": mask}
    return found


def results(model, inputs):
    """Its outputs and, where it keeps a cache, the first of one step of decoding."""
    accepted = inspect.signature(model.forward).parameters
    torch.manual_seed(2)  # some draw noise even in inference
    with torch.no_grad():
        output = model(**inputs)
        parts = output.values() if isinstance(output, dict) else output
        found = [each for each in parts if torch.is_tensor(each) and each.is_floating_point()]
        cache = getattr(output, "past_key_values", None) or getattr(output, "cache", None)
        if cache is not None and "input_ids" in inputs and "decoder_input_ids" not in inputs:
            step = {
                "input_ids": inputs["input_ids"][:, :1],
                ("cache" if "cache" in accepted else "past_key_values"): cache,
            }
            if (mask := inputs.get("attention_mask")) is not None:
                step["attention_mask"] = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
            found.append(model(**step)[0])
    return found
