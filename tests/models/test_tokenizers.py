"""Each form of a tokenizer gives the tokens and the text that transformers gives."""

import pytest

import dimc
from dimc.pipeline.text import Tokenizer
from dimc.pipeline.translation import Direction
from tests.support.tiny_checkpoints import recording
from tests.support.tiny_tokenizers import CASES, LIMIT, PAIRS, SOURCES, TEXTS, TRANSLATORS, processor, write

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("name", CASES)
def test_as_in_transformers(name, tmp_path):
    expected = recording("tokenizers")[name]
    ours = processor(write(name, tmp_path))
    assert [*map(ours.prompt_ids, TEXTS)] == expected["ids"]
    assert [*map(ours.tokenizer.decode, expected["ids"])] == expected["texts"]
    assert [[ids, segments.tolist()] for ids, segments in ours.classifier_inputs(PAIRS)] == expected["pairs"]


@pytest.mark.parametrize("name", TRANSLATORS)
def test_those_of_translation_models_as_in_transformers(name, tmp_path):
    expected = recording("tokenizers")[name]
    ours = processor(write(name, tmp_path))
    assert [Direction.of(ours.settings).framed(ours.prompt_ids(each)) for each in SOURCES] == expected["ids"]
    assert [*map(ours.tokenizer.decode, expected["ids"])] == expected["texts"]


def test_m2m100_has_its_languages_though_no_file_lists_them(tmp_path):
    options = {"language_codes": "m2m100", "src_lang": "zu", "additional_special_tokens": []}
    ours = processor(write("m2m_100", tmp_path, **options))
    assert Direction.of(ours.settings).framed(ours.prompt_ids("the cat")) == [135, 11, 12, 0]  # As in transformers.


def test_an_embedded_text_keeps_the_white_space_at_its_ends(tmp_path):
    ours = processor(write("roberta", tmp_path), truncation=99)
    assert ours.embedding_ids(TEXTS) == recording("tokenizers")["roberta"]["ids"]


def test_a_prompt_and_lower_case_leave_special_tokens_alone(tmp_path):
    ours = processor(write("bert", tmp_path, do_lower_case=False), lowercase=True, prompt="THE ")
    assert [*map(ours.tokenizer.token, *ours.embedding_ids(["CAT [MASK]"]))] == [
        "[CLS]",
        "the",
        "cat",
        "[MASK]",
        "[SEP]",
    ]


@pytest.mark.parametrize(("name", "word"), [("bert", "a"), ("bert-left", "b")])
def test_only_the_end_that_is_kept_of_a_long_text_is_read(name, word, tmp_path, monkeypatch):
    ours = processor(write(name, tmp_path))
    encode = Tokenizer.encode
    sizes = []

    def counted(tokenizer, texts, **options):
        sizes.extend(map(len, texts))
        return encode(tokenizer, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    (ids,) = ours.embedding_ids([" " * 9000 + "a " * 500_000 + "b " * 500_000 + " " * 9000])
    assert [*map(ours.tokenizer.token, ids)] == ["[CLS]", *[word] * (LIMIT - 2), "[SEP]"]
    assert max(sizes) < 20_000


@pytest.mark.parametrize(("first", "second", "kept"), [(1201, 1200, 5), (1200, 1200, 4), (1200, 1201, 4)])
def test_of_two_long_texts_the_one_with_more_tokens_gets_the_odd_one(first, second, kept, tmp_path):
    ours = processor(write("bert", tmp_path))
    ((ids, _),) = ours.classifier_inputs([("a " * first, "cat     " * second)])
    assert [*map(ours.tokenizer.token, ids)] == ["[CLS]", *["a"] * kept, "[SEP]", *["cat"] * (9 - kept), "[SEP]"]


def test_another_class_leaves_a_model_that_takes_only_numbers(tmp_path):
    with pytest.warns(UserWarning, match="BertJapaneseTokenizer"):
        ours = processor(write("bert", tmp_path, tokenizer_class="BertJapaneseTokenizer"))
    with pytest.raises(dimc.DimcError, match=r"only token ids.*tokenizer_class BertJapaneseTokenizer"):
        ours.embedding_ids(["a"])


@pytest.mark.parametrize(
    "options",
    [
        {"split_special_tokens": True},
        {"sp_model_kwargs": {"enable_sampling": True}},
        {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
        {"truncation_side": "middle"},
        {"added_tokens_decoder": {"5": {}}},
        {"cls_token": None},
    ],
)
def test_an_option_that_cannot_be_honoured(options, tmp_path):
    with pytest.raises(dimc.DimcError, match=f"tokenizer_config.json has {next(iter(options))}="):
        processor(write("bert", tmp_path, **options))


@pytest.mark.parametrize(
    ("name", "file"), [("t5", "spiece.model"), ("gpt2", "merges.txt"), ("bert", "vocab.txt"), ("marian", "source.spm")]
)
def test_a_damaged_vocabulary(name, file, tmp_path):
    (write(name, tmp_path) / file).write_bytes(b"\xff\xff")
    with pytest.raises(dimc.DimcError, match=f"cannot read .*{file}"):
        processor(tmp_path)
