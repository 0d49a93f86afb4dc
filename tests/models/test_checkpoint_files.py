"""What a checkpoint's files say is honoured, or refused with its name."""

import json

import numpy as np
import pytest

import dimc
from tests.support.suite import assert_rows
from tests.support.tiny_checkpoints import TOKENS, recording, write_checkpoint

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"model_type": "mamba"}, 'model_type="mamba"; dimc supports "bert", "distilbert"'),
        ("bert", {"architectures": ["BertForQuestionAnswering"]}, "dimc supports BertModel, "),
        ("bert", {"position_embedding_type": "relative_key"}, 'dimc supports "absolute"'),
        ("bert", {"hidden_act": "mish"}, 'hidden_act="mish"; dimc supports "gelu"'),
        ("bert", {"hidden_size": "16"}, 'hidden_size="16"; expected'),
        ("bert", {"num_hidden_layers": 3}, "it lacks encoder.layer.2.attention.self.query.weight"),
        ("bert", {"num_attention_heads": 3}, "does not divide"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "code of the checkpoint's own"),
        ("llama", {"quantization_config": {"bits": 4}}, "take the unquantised checkpoint"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, 'dimc supports "default", "linear", "llama3"'),
        ("llama", {"mlp_bias": False}, "mlp.gate_proj.bias, for which the configuration has no place"),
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
