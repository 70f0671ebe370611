"""Tiny random models give the same logits and tokens on our back end as on the built-in ones."""

import pytest

import attnladder as al
from attnladder.adapters import huggingface
from support import peer
from support.cases import qkv

torch, transformers = peer("torch"), peer("transformers")
SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # the default makes attention nearly uniform, which hides mistakes
    "pad_token_id": 0,
    "eos_token_id": None,
}
MODELS = {
    "llama": ({}, "sdpa"),
    "mistral": ({"sliding_window": 5}, "sdpa"),
    "gemma2": ({"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}, "eager"),
    "gpt_oss": ({"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 6}, "eager"),
}


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind][0])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model, backend, tokens, **options):
    model.set_attn_implementation(backend)
    return model.generate(
        tokens,
        attention_mask=tokens != 0,
        max_new_tokens=10,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_decoding(kind, padding, cache):
    model, tokens = tiny(kind), torch.randint(1, 97, (2, 12))
    tokens[1, :padding] = 0
    theirs, ours = (
        generate(model, backend, tokens, cache_implementation=cache)
        for backend in (MODELS[kind][1], huggingface.register())
    )
    assert model.config._attn_implementation == "attnladder"
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


def test_an_encoder_and_decoder_with_a_position_bias():
    logits = []
    for backend in "eager", huggingface.register():
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=97, d_model=16, d_kv=8, d_ff=16, num_layers=1)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=backend)
        tokens = torch.tensor([[5, 6, 7, 8, 9], [3, 4, 0, 0, 0]])
        with torch.no_grad():
            result = model.eval()(tokens, tokens != 0, decoder_input_ids=tokens[:, :3] + 1)
        logits.append(result.logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_training_is_refused():
    model = tiny("llama")
    model.set_attn_implementation(huggingface.register())
    with pytest.raises(ValueError, match="computes no gradients"):
        model(torch.tensor([[1, 2]]))


@pytest.mark.slow
def test_a_real_model_in_a_padded_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["The capital of France is", "Write a short poem about a ladder that climbs itself:"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = []
    for backend in "sdpa", huggingface.register():
        model.set_attn_implementation(backend)
        tokens.append(model.generate(**batch, max_new_tokens=24, do_sample=False))
    assert torch.equal(*tokens)


def test_a_long_decode_step_on_pytorchs_threads():
    arrays = qkv(9, 1, 5000, 64, kv_heads=3)
    out, _ = huggingface._forward(None, *map(torch.from_numpy, arrays), None)
    assert huggingface._pytorch_team()
    al.assert_attention_close(out.swapaxes(1, 2), *arrays)
    tiny_numbers = torch.full((1 << 20,), 1e-40)  # its threads must not go on flushing subnormals
    assert (tiny_numbers * 2).view(torch.int32).all()
