"""Tiny random models give the same logits and tokens on our back end as on the built-in ones."""

import copy

import pytest

import attnladder as al
from attnladder.adapters import huggingface
from support import peer
from support.cases import qkv
from support.tiny_models import batches, results, tiny_model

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


@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        "Gemma2ForCausalLM",  # has a softcap
        "GptOssForCausalLM",  # learns its sinks
        "T5ForConditionalGeneration",  # learns its bias
        "Inkling2ForCausalLM",  # has a sink for each query
    ],
)
def test_every_weight_gets_eagers_gradient(name):
    theirs, ours = (
        tiny_model(getattr(transformers, name), backend).requires_grad_()
        for backend in ("eager", huggingface.register())
    )
    for inputs in batches(ours).values():  # the loss includes the rows of the padding
        found, expected = (
            torch.autograd.grad(
                model(**inputs).logits.square().mean(),
                [*model.parameters()],
                materialize_grads=True,
            )
            for model in (ours, theirs)
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_dropout_is_refused_in_training():
    model = tiny_model(transformers.LlamaModel, huggingface.register(), attention_dropout=0.1)
    model(torch.tensor([[1, 2]]))
    with pytest.raises(al.RefusalError, match=r"dropout_p is 0\.1"):
        model.train()(torch.tensor([[1, 2]]))


@pytest.mark.filterwarnings("ignore:.*computes attention itself")
@pytest.mark.parametrize(
    "name",
    [
        "BloomForCausalLM",  # adds the mask in code of its own
        "MPNetModel",
        "SplinterModel",  # an encoder that does not say it is one
        "DeepseekV4ForCausalLM",  # lengthens the mask
        "Inkling2ForCausalLM",  # has a sink for each query
        "ErgoForCausalLM",  # mixes padding into real tokens
    ],
)
def test_models_that_treat_the_mask_in_their_own_way(name):
    theirs, ours = (
        tiny_model(getattr(transformers, name), backend)
        for backend in ("eager", huggingface.register())
    )
    for inputs in batches(ours).values():
        torch.testing.assert_close(
            results(ours, inputs), results(theirs, inputs), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("padding", [0, 7])
def test_the_dense_mask_is_not_built_for_a_model_that_only_passes_it_on(padding, monkeypatch):
    monkeypatch.setattr("attnladder.adapters.huggingface_mask.DeferredMask.build", None)
    tokens = torch.randint(1, 97, (2, 12))
    tokens[1, :padding] = 0
    assert generate(tiny("llama"), huggingface.register(), tokens).sequences.shape == (2, 22)


def test_a_model_that_never_calls_us_says_so():
    with pytest.warns(UserWarning, match="computes attention itself"):
        tiny_model(transformers.BloomModel, huggingface.register())


@pytest.mark.filterwarnings("ignore:.*computes attention itself")
def test_a_model_with_its_own_table_is_refused():
    with pytest.raises(ValueError, match="its own table, GPT_NEO_ATTENTION_CLASSES"):
        tiny_model(transformers.GPTNeoModel, huggingface.register())


def test_a_model_that_reads_the_mask_as_booleans_is_refused():
    model = tiny_model(transformers.NemotronAsrStreamingEncoder, huggingface.register())
    with pytest.raises(ValueError, match="reads its mask as booleans"):
        model(**batches(model)["unpadded"])


def test_indices_in_place_of_a_mask_are_refused():
    sparse = {"layer_types": ["minimax_m3_sparse"] * 2, "index_block_size": 2}
    model = tiny_model(transformers.MiniMaxM3VLTextModel, huggingface.register(), **sparse)
    with pytest.raises(ValueError, match="each query's keys as block_indices"):
        model(**batches(model)["unpadded"])


def test_a_keyword_that_eager_would_act_on_is_refused(monkeypatch):
    model = tiny_model(transformers.LlamaModel, huggingface.register())
    inputs = batches(model)["unpadded"]
    model(**inputs, temperature=2.0)  # Llama's own eager attention ignores it too
    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.eager_attention_forward",
        lambda module, query, key, value, attention_mask, temperature: None,
    )
    monkeypatch.setattr(huggingface, "_eager_keywords", huggingface._eager_keywords.__wrapped__)
    with pytest.raises(ValueError, match="LlamaAttention passes temperature"):
        model(**inputs, temperature=2.0)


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
    assert peer("attnladder.frameworks.torch_ops")._team()
    al.assert_attention_close(out.swapaxes(1, 2), *arrays)
    tiny_numbers = torch.full((1 << 20,), 1e-40)  # its threads must not go on flushing subnormals
    assert (tiny_numbers * 2).view(torch.int32).all()


@pytest.fixture
def appending_cache(monkeypatch):
    """With so little to spare that it must grow during a test."""
    from attnladder.adapters import huggingface_cache

    monkeypatch.setattr(huggingface_cache, "SPARE_TOKENS", 1)
    return huggingface_cache.AppendingCache


@pytest.mark.parametrize(
    ("kind", "search"),
    [
        ("llama", {}),
        ("gemma2", {}),  # every other layer has a window
        ("llama", {"num_beams": 3}),
        ("llama", {"prompt_lookup_num_tokens": 3}),  # crops the guesses that were wrong
    ],
)
def test_the_appending_cache_gives_the_bits_of_the_default(kind, search, appending_cache):
    model, tokens = tiny(kind), torch.randint(1, 5, (1 if search else 2, 12))
    default = generate(model, huggingface.register(), tokens, **search)
    cache = appending_cache(config=model.config)
    ours = generate(model, huggingface.register(), tokens, cache=cache, **search)
    assert torch.equal(ours.sequences, default.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(default.logits))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_moves_no_key_and_a_copy_goes_its_own_way(dtype, appending_cache):
    k, v = torch.randn(2, 3, 2, 12, 8).to(getattr(torch, dtype))
    cache = appending_cache()
    prompt, _ = cache.update(k[:, :, :10], v[:, :, :10], 0)
    other = copy.deepcopy(cache)
    keys, values = cache.update(k[:, :, 10:], v[:, :, 10:], 0)
    other_keys, _ = other.update(-k[:, :, 10:], v[:, :, 10:], 0)
    assert keys.data_ptr() == prompt.data_ptr()
    assert torch.equal(keys, k)
    assert torch.equal(values, v)
    assert torch.equal(other_keys, torch.cat([k[:, :, :10], -k[:, :, 10:]], dim=2))


def test_gradients_pass_through_the_appending_cache(appending_cache):
    cache, k = appending_cache(), torch.ones(1, 2, 3, 8, requires_grad=True)
    cache.update(k.detach(), k.detach(), 0)
    cache.update(k, k, 0)
    keys, _ = cache.update(k.detach(), k.detach(), 0)
    assert torch.equal(torch.autograd.grad(keys.sum(), k)[0], k)
