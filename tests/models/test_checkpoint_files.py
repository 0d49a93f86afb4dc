"""What a checkpoint's files say is honoured, or refused with its name."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dimc
from dimc.driver.pretrained import OpenCheckpoint
from dimc.pipeline.processor import Processor
from tests.support.suite import assert_rows
from tests.support.tiny_checkpoints import NEW_TOKENS, TOKENS, recording, write_checkpoint

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"model_type": "mamba"}, 'model_type="mamba"; dimc supports "bart", "bert"'),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, "dimc supports BertModel, "),
        ("bert", {"position_embedding_type": "relative_key"}, 'dimc supports "absolute"'),
        ("bert", {"hidden_act": "mish"}, 'hidden_act="mish"; dimc supports "gelu"'),
        ("bert", {"hidden_size": "16"}, 'hidden_size="16"; expected'),
        ("bert", {"num_hidden_layers": 3}, "it lacks encoder.layer.2.attention.self.query.weight"),
        ("bert", {"num_attention_heads": 3}, "does not divide"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "code of the checkpoint's own"),
        ("llama", {"quantization_config": {"bits": 4}}, "take the unquantised checkpoint"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, 'dimc supports "default", "linear", "llama3"'),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("phi3", {"rope_parameters": {"rope_type": "su", "short_factor": [1]}}, "expected 4 positive numbers"),
        ("phi3", {"num_key_value_heads": 4}, "qkv_proj.weight should have 96 rows"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("llama", {"mlp_bias": False}, "mlp.gate_proj.bias, for which the configuration has no place"),
        ("llama", {"is_causal": False}, "is_causal=false; dimc supports true"),
        ("llama", {"sliding_window": 4}, "a Llama has no sliding window"),
        ("gpt2", {"num_attention_heads": 3}, "does not divide"),
        ("wav2vec2", {"add_adapter": True}, "add_adapter=true"),
    ],
)
def test_an_option_that_cannot_be_honoured(name, options, message, tmp_path):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(write_checkpoint(recording(name), tmp_path, **options))


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"model_type": ', "cannot read .*config.json as JSON"),
        ("config.json", b"[]", "not a JSON object"),
        ("generation_config.json", b'{"no_repeat_ngram_size": 3}', "no_repeat_ngram_size=3"),
        ("model.safetensors", None, "safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "model.safetensors"),
    ],
)
def test_a_missing_or_damaged_file(file, contents, message, tmp_path):
    path = write_checkpoint(recording("gpt2"), tmp_path) / file
    path.unlink()
    if contents:
        path.write_bytes(contents)
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(encoding, tmp_path):
    recorded = recording("bert")
    path = write_checkpoint(recorded, tmp_path) / "config.json"
    path.write_text(json.dumps(recorded["files"]["config.json"], indent=2), encoding, newline="\r\n")
    assert_rows(dimc.interpret(tmp_path).encode(ids=TOKENS).rows("hidden"), recorded["results"]["hidden"], 1e-4)


def test_a_name_of_the_wrong_form():
    with pytest.raises(dimc.DimcError, match="not of the form hf:ORG/NAME"):
        dimc.interpret("hf:a/b/c")


POOLINGS = {
    "cls_token": lambda hidden: hidden[0],
    "max_tokens": lambda hidden: hidden.max(axis=0),
    "mean_tokens": lambda hidden: hidden.mean(axis=0),
    "mean_sqrt_len_tokens": lambda hidden: hidden.sum(axis=0) / len(hidden) ** 0.5,
    "weightedmean_tokens": lambda hidden: np.average(hidden, axis=0, weights=range(1, len(hidden) + 1)),
    "lasttoken": lambda hidden: hidden[-1],
}


@pytest.mark.parametrize("modules", [["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]])
@pytest.mark.parametrize("modes", [["cls_token"], [*POOLINGS]])
def test_pooling(modes, modules, tmp_path):
    recorded = recording("bert")
    write_checkpoint(recorded, tmp_path)
    listed = [{"type": f"sentence_transformers.models.{each}", "path": f"1_{each}"} for each in modules]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{mode}": mode in modes for mode in POOLINGS}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    rows = [np.array(row) for row in recorded["results"]["hidden"]]
    expected = np.array([np.concatenate([POOLINGS[mode](row) for mode in modes]) for row in rows])
    if "Normalize" in modules:
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert_rows(dimc.interpret(tmp_path).encode(ids=TOKENS)["embedding"], expected, 1e-4)


def write_modules(folder, files, modules=("Transformer", "Pooling", "Normalize")):
    listed = [{"type": f"sentence_transformers.models.{each}", "path": f"1_{each}"} for each in modules]
    (folder / "1_Pooling").mkdir()
    for name, contents in {"modules.json": listed, "1_Pooling/config.json": {"pooling_mode": "mean"}, **files}.items():
        (folder / name).write_text(json.dumps(contents))


def test_a_language_model_with_a_pooling_module_is_an_embedder(tmp_path):
    recorded = recording("qwen3-reranker")
    write_checkpoint(recorded, tmp_path, architectures=["Qwen3ForCausalLM"])
    write_modules(tmp_path, {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}, ["Transformer", "Pooling"])
    expected = [row[-1] for row in recorded["results"]["hidden"]]
    assert_rows(dimc.interpret(tmp_path).encode(ids=TOKENS)["embedding"], expected, 1e-4)


def test_a_list_of_modes_is_joined_normalised_and_then_cut(tmp_path):
    recorded = recording("bert")
    files = {"1_Pooling/config.json": {"pooling_mode": ["mean", "cls"]}}
    write_modules(
        write_checkpoint(recorded, tmp_path), files | {"config_sentence_transformers.json": {"truncate_dim": 20}}
    )
    joined = np.array([[*np.mean(row, axis=0), *row[0]] for row in recorded["results"]["hidden"]])
    expected = joined[:, :20] / np.linalg.norm(joined, axis=1, keepdims=True)
    assert_rows(dimc.interpret(tmp_path).encode(ids=TOKENS)["embedding"], expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("bert", "1_Pooling/config.json", {"pooling_mode": ["mean", "median"]}),
        ("bert", "sentence_bert_config.json", {"transformer_task": "fill-mask"}),
        ("bert", "sentence_roberta_config.json", {"config_args": {"num_hidden_layers": 1}}),
        ("bert", "config_sentence_transformers.json", {"activation_fn": "own.Activation"}),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "lost"}),
        ("llama", "generation_config.json", {"num_beams": 4}),
        ("llama", "generation_config.json", {"penalty_alpha": 0.6}),
        ("t5", "generation_config.json", {"encoder_no_repeat_ngram_size": 3}),
        ("marian", "generation_config.json", {"bad_words_ids": [[40]]}),
    ],
)
def test_an_option_of_another_file_that_cannot_be_honoured(name, file, options, tmp_path):
    modules = ["Transformer", "Pooling"] if name == "bert" else []
    write_modules(write_checkpoint(recording(name), tmp_path), {file: options}, modules)
    with pytest.raises(dimc.DimcError, match=f"{file} has {next(iter(options))}="):
        dimc.interpret(tmp_path)


def test_an_unknown_key_is_named_and_changes_nothing(tmp_path):
    recorded = recording("bert")
    with pytest.warns(UserWarning, match="does not know trained_by in config.json"):
        model = dimc.interpret(write_checkpoint(recorded, tmp_path, trained_by="me"))
    assert_rows(model.encode(ids=TOKENS).rows("hidden"), recorded["results"]["hidden"], 1e-4)


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({}, 1 / (1 + np.exp(-2))),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, 2),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, np.tanh(2)),
    ],
)
def test_a_cross_encoder_has_its_activation(options, score, tmp_path):
    write_checkpoint(recording("bert"), tmp_path, id2label={0: "a"}, **options)
    processor = Processor(OpenCheckpoint(str(tmp_path)).assets)
    assert processor.labelled(np.float32([2]))["score"] == pytest.approx(score)


def generated(model):
    return [row.tolist() for row in model.generate(prompt=TOKENS, max_new_tokens=NEW_TOKENS).rows("tokens")]


def test_longrope_ends_where_its_factors_would_change(tmp_path):
    model = dimc.interpret(write_checkpoint(recording("phi3"), tmp_path))
    with pytest.raises(dimc.DimcError, match="32"):
        model.generate(prompt=[[3] * 33], max_new_tokens=1)


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    recorded = recording("llama")
    write_checkpoint(recorded, tmp_path, tie_word_embeddings=True)
    assert generated(dimc.interpret(tmp_path)) == recorded["results"]["tokens"]


@pytest.mark.parametrize(("name", "words"), [("qwen3", "model.embed_tokens.weight"), ("t5", "shared.weight")])
def test_a_tied_embedding_may_be_stored_as_the_head(name, words, tmp_path):
    recorded = recording(name)
    tensors = load_file(path := write_checkpoint(recorded, tmp_path) / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop(words)
    save_file(tensors, path)
    assert generated(dimc.interpret(tmp_path)) == recorded["results"]["tokens"]


def test_one_file_comes_before_older_shards(tmp_path):
    recorded = recording("llama")
    tensors = load_file(write_checkpoint(recorded, tmp_path) / "model.safetensors")
    shard = "model-00001-of-00001.safetensors"
    save_file({name: -each for name, each in tensors.items()}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    assert generated(dimc.interpret(tmp_path)) == recorded["results"]["tokens"]
