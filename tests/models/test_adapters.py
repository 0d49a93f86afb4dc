"""A LoRA folder gives what PEFT gives with its base."""

import pytest

import dimc
from tests.models.test_families import check_decoder, check_encoder
from tests.support.tiny_checkpoints import recording, write_adapter

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("name", ["lora-qwen3", "lora-gpt2", "lora-phi3"])
def test_a_language_model(name, tmp_path):
    recorded = recording(name)
    check_decoder(dimc.interpret(write_adapter(recorded, tmp_path)), recorded["results"], end=recorded["end"] or ())


def test_a_classifier_on_a_base_without_a_head(tmp_path):
    recorded = recording("lora-mpnet")
    check_encoder(dimc.interpret(write_adapter(recorded, tmp_path)), recorded["results"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"use_dora": True}, "use_dora=true"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights="pissa"'),
        ({"base_model_name_or_path": "/no/such/base"}, "expected a folder"),
    ],
)
def test_an_adapter_that_cannot_be_merged(options, message, tmp_path):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(write_adapter(recording("lora-gpt2"), tmp_path, **options))


def test_an_adapter_of_another_base(tmp_path):
    with pytest.raises(dimc.DimcError, match=r"which its base .* lacks"):
        dimc.interpret(write_adapter(recording("lora-gpt2") | {"base": "llama"}, tmp_path))
