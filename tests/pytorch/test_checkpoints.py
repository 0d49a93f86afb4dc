"""Checkpoints that have no family, against transformers itself."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import dimc
import dimc.frontend as rf

pytestmark = pytest.mark.thorough

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = SMALL | {"image_size": 16, "patch_size": 8}
LABELS = {"id2label": {0: "cat", 1: "dog", 2: "cat"}}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "sat", "here"]
WAVES = SMALL | {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 4]}
WAVES |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)) for size in ((31, 50), (44, 23))
]


def saved(folder, name, *beside, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for each in (model, *beside):
        each.save_pretrained(folder)
    return model


def piped(folder):
    dimc.compile(folder).save(folder / "model.vmfb")
    return dimc.Pipeline(folder / "model.vmfb")


def tokenizer():
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def logits_of(results):
    return [[*each["logits"].values()] for each in results]


def test_a_classifier_of_images(tmp_path):
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}, crop_pct=0.8)
    model = saved(tmp_path, "ViTForImageClassification", processor, **PATCHES, **LABELS)
    pixels = processor(IMAGES, return_tensors="pt")
    pipeline = piped(tmp_path)
    np.testing.assert_allclose(logits_of(pipeline.classify(IMAGES)), model(**pixels).logits, atol=1e-5)
    class_tokens = model.vit(**pixels).last_hidden_state[:, 0]
    np.testing.assert_allclose(pipeline.embed(np.asarray(IMAGES[1])), class_tokens[1], atol=1e-5)
    assert pipeline.embed([]).shape == (0, 16)
    IMAGES[0].save(tmp_path / "first.png")
    command = [sys.executable, "-m", "dimc", "run", tmp_path / "model.vmfb", "--image", tmp_path / "first.png"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed) == pipeline.classify(str(tmp_path / "first.png"))


def test_images_that_keep_their_proportions_are_ragged(tmp_path):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 40}, do_center_crop=False)
    model = saved(tmp_path, "ResNetModel", processor, hidden_sizes=[8, 16], depths=[1, 1], embedding_size=8)
    wanted = [model(**processor(each, return_tensors="pt")).pooler_output.ravel() for each in IMAGES]
    np.testing.assert_allclose(piped(tmp_path).embed(IMAGES), np.stack(wanted), atol=1e-4)


def test_a_processor_with_steps_of_its_own_is_not_imitated(tmp_path):
    saved(
        tmp_path, "ViTModel", transformers.LevitImageProcessorPil(size={"shortest_edge": 16}, crop_size=16), **PATCHES
    )
    with pytest.raises(dimc.DimcError, match="cannot prepare images as this checkpoint's LevitImageProcessor does"):
        piped(tmp_path).embed(IMAGES)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_texts_and_images_in_one_space(tmp_path, family):
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    text = SMALL | {"vocab_size": len(WORDS), "max_position_embeddings": 9, "eos_token_id": 3, "pad_token_id": 0}
    model = saved(tmp_path, f"{family}Model", processor, tokenizer(), text_config=text, vision_config=PATCHES)
    found = piped(tmp_path).embed(["a cat sat", IMAGES[0], "dog"])
    padding = {"padding": "max_length", "max_length": 9} if family == "Siglip" else {}
    for row, words in ((0, "a cat sat"), (2, "dog")):
        ids = tokenizer()(words, return_tensors="pt", **padding).input_ids
        np.testing.assert_allclose(found[row], model.get_text_features(ids).pooler_output[0], atol=1e-4)
    pixels = processor(IMAGES[0], return_tensors="pt")
    np.testing.assert_allclose(found[1], model.get_image_features(**pixels).pooler_output[0], atol=1e-4)


def test_a_classifier_of_pairs_of_texts(tmp_path):
    sizes = SMALL | {"vocab_size": len(WORDS), "embedding_size": 8, "max_position_embeddings": 9}
    model = saved(tmp_path, "ElectraForSequenceClassification", tokenizer(), **sizes, **LABELS)
    pairs = [("A cat", "sat here"), ("dog", "a dog " * 20)]
    inputs = [tokenizer()(*each, return_tensors="pt", truncation=True, max_length=9) for each in pairs]
    wanted = [model(**each).logits[0] for each in inputs]
    np.testing.assert_allclose(logits_of(piped(tmp_path).classify(pairs)), np.stack(wanted), atol=1e-5)


def test_a_classifier_of_audio(tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    model = saved(tmp_path, "HubertForSequenceClassification", extractor, **WAVES, **LABELS, classifier_proj_size=4)
    clips = [np.random.default_rng(0).standard_normal(each, np.float32) / 9 for each in (400, 733)]
    wanted = [model(**extractor(each, sampling_rate=16000, return_tensors="pt")).logits[0] for each in clips]
    np.testing.assert_allclose(logits_of(piped(tmp_path).classify(clips)), np.stack(wanted), atol=1e-4)


def test_a_ctc_model(tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3, "<unk>": 4}))
    letters = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", bos_token=None, eos_token=None)
    model = saved(tmp_path, "HubertForCTC", extractor, letters, **WAVES, vocab_size=5)
    clip = np.random.default_rng(0).standard_normal(900, np.float32) / 9
    labels = model(**extractor(clip, sampling_rate=16000, return_tensors="pt")).logits[0].argmax(-1)
    assert piped(tmp_path).transcribe(clip).split() == letters.decode(labels).split() != []


def test_a_new_head_learns_and_running_moments_stay(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    saved(tmp_path, "ResNetModel", processor, hidden_sizes=[8], depths=[1], embedding_size=8)
    model = dimc.Checkpoint(tmp_path, labels=["first", "second"])
    optimizer = rf.optim.AdamW(model, learning_rate=0.02)
    pixels = model.classify_images.specs["pixels"]

    @dimc.export({"pixels": pixels, "target": dimc.Spec(pixels.dims[:1], "int32")}, model=model, train=True)
    def train_step(pixels, target):
        logits = model.classify_images(pixels)["logits"]
        losses = -rf.gather(rf.log_softmax(logits, axis=logits.dims[-1]), indices=target, axis=logits.dims[-1])
        optimizer.minimize(loss := rf.reduce_mean(losses, axis=target.dims))
        return loss

    trained = dimc.interpret([train_step])
    batch = {"pixels": np.stack(processor(IMAGES).pixel_values), "target": [0, 1]}
    losses = [float(trained.train_step(**batch)["output"]) for _ in range(25)]
    assert losses[-1] < losses[0] / 5
    assert all(each.auxiliary == ("running" in name) for name, each in model.named_parameters())


def test_weights_that_do_not_fit_are_refused(tmp_path):
    saved(tmp_path, "ElectraModel", **SMALL, vocab_size=10, embedding_size=8)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "vocab_size": 11}))
    with pytest.raises(dimc.DimcError, match=r"(?s)it lacks encoder.layer.1.*word_embeddings.weight has the shape"):
        dimc.interpret(tmp_path)


def test_a_checkpoint_cannot_choose_a_kernel_from_a_hub(tmp_path):
    model = saved(tmp_path, "ElectraModel", **SMALL, vocab_size=10, embedding_size=8)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "no such kernel"}))
    (found,) = dimc.interpret(tmp_path).encode(ids=[[3]]).rows("hidden")
    np.testing.assert_allclose(found, model(torch.tensor([[3]]))[0][0], atol=1e-5)
