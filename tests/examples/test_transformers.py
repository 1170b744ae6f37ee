"""The language model and the sentence encoder give what `transformers` gives in float32."""

import tracemalloc

import numpy as np
import pytest
from reference import kl_divergence
from texts import PARAGRAPHS, SENTENCES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

from hub import find_model, find_tokenizer  # noqa: E402
from language_model import Model  # noqa: E402
from sentence_encoder import Encoder  # noqa: E402

TINY = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"initializer_range": 0.1}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
TOKENS = [7 * i % 90 + 3 for i in range(24)]


def tiny_model(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY, **settings)
    factory = transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM
    model = factory.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def true_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def fed_in_pieces(model, tokens):
    """A prompt, and then one token at a time."""
    half = len(tokens) // 2
    pieces = [model.logits(tokens[:half], 0, last=half)]
    pieces += [model.logits([tokens[position]], position) for position in range(half, len(tokens))]
    return np.concatenate(pieces)


def assert_near(got, want):
    assert np.linalg.norm(got - want) < 0.04 * np.linalg.norm(want)


def write_gguf(path, model, type_of, architecture="llama"):
    """Also gives the model the weights that the file holds."""
    config = model.config
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        kind = gguf.GGMLQuantizationType[type_of(name) if values.ndim == 2 else "F32"]
        stored = gguf.quantize(values, kind)
        values[...] = gguf.dequantize(stored, kind)
        if "q_proj" in name or "k_proj" in name:  # GGUF turns adjacent pairs
            stored = stored.reshape(-1, 2, config.head_dim // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 5}),
        ("qwen2", {"num_key_value_heads": 2}),
    ],
)
def test_a_sharded_folder(kind, settings, tmp_path):
    original = tiny_model(kind, **settings)
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_near(fed_in_pieces(Model(tmp_path, len(TOKENS)), TOKENS), true_logits(original, TOKENS))


def test_a_gguf_file_of_mixed_types(tmp_path):
    types = {"q_proj": "Q4_0", "k_proj": "Q5_1", "v_proj": "F16", "up_proj": "F32", "embed_tokens": "Q5_0"}
    original = tiny_model("llama", num_key_value_heads=2)
    write_gguf(tmp_path / "tiny.gguf", original, lambda name: types.get(name.split(".")[-2], "Q8_0"))
    assert_near(fed_in_pieces(Model(tmp_path / "tiny.gguf", len(TOKENS)), TOKENS), true_logits(original, TOKENS))


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    write_gguf(tmp_path / "tiny.gguf", tiny_model("llama"), lambda name: "Q8_0", architecture="gemma")
    with pytest.raises(ValueError, match="gemma"):
        Model(tmp_path / "tiny.gguf")
    tiny_model("llama", hidden_act="relu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="hidden_act"):
        Model(tmp_path)
    with pytest.raises(ValueError, match="model_type"):
        Encoder(tmp_path)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_an_encoder_masks_its_padding(kind, tmp_path):
    original = tiny_model(kind)
    original.save_pretrained(tmp_path)
    ids = np.reshape(TOKENS, (2, -1))
    is_real = np.arange(12) < [[12], [5]]
    with torch.no_grad():
        want = original(torch.tensor(ids), attention_mask=torch.tensor(is_real)).last_hidden_state.numpy()
    assert_near(Encoder(tmp_path).hidden_states(ids, is_real)[is_real], want[is_real])


@pytest.mark.models
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_the_accuracy_and_memory_of_a_real_language_model(kind, tmp_path):
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    path = tmp_path / "model.gguf"
    write_gguf(path, original, lambda name: kind)
    tokens = find_tokenizer(str(folder)).encode(" ".join(PARAGRAPHS))
    tracemalloc.start()
    model = Model(path, len(tokens))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held - sum(2 * layer.keys.nbytes for layer in model.layers) < 1.15 * path.stat().st_size
    divergence = kl_divergence(true_logits(original, tokens), fed_in_pieces(model, tokens))
    assert divergence < 0.01


@pytest.mark.models
def test_the_accuracy_of_a_real_encoder():
    folder = find_model("sentence-transformers/all-MiniLM-L6-v2")
    original = transformers.AutoModel.from_pretrained(folder)
    sentences = find_tokenizer(str(folder))(SENTENCES + PARAGRAPHS)["input_ids"]
    with torch.no_grad():
        want = torch.cat([original(torch.tensor([ids])).last_hidden_state.mean(1) for ids in sentences])
    cosines = (Encoder(folder).embed(sentences) * torch.nn.functional.normalize(want).numpy()).sum(1)
    assert cosines.min() > 0.995
