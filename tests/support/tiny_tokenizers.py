"""Tiny tokenizers in each form that checkpoints have. `tools/record_checkpoints.py` records their tokens."""

import json
import string

from sentencepiece import sentencepiece_model_pb2

from dimc.models.config import Config
from dimc.models.preprocessing import assets
from dimc.models.tokenizer import TokenizerFiles
from dimc.pipeline.processor import Processor

TEXTS = [
    "the cat",
    "  The CAT é ",
    "covid cat\n",
    "東京 🎉",
    "a , it 's 12 .",
    "a </s> [SEP] <mask> <extra_id_1> cat",
    "",
]
SOURCES = [*TEXTS, ">>de<< the ü cat", ">>xx<<a", "aü üü fra_Latn __de__ <unk>b"]
LIMIT = 12
PAIRS = [("the cat", "a b c d " * 400), ("a b c " * 500 + "d", "the cat " * 5), ("a b " * 9, "c d " * 8)]

_WORDS = ["th", "the", "at", "cat", "co", "12"]
_LETTERS = [*string.ascii_lowercase, *"TCA12,.'é東"]
_WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<pad>", "<mask>", *_WORDS, *_LETTERS]
_WORD_PIECES += [f"##{each}" for each in _LETTERS]
_MERGES = ["t h", "th e", "a t", "c at", "Ġ cat", "1 2", "Ġ Ġ"]
_BYTES = ["<s>", "<pad>", "</s>", "<unk>", *map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
_BYTES += [each.replace(" ", "") for each in _MERGES]


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def _sentence_pieces(kind, first):
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.ModelType.Value(kind)
    model.trainer_spec.unk_id = first.index("<unk>")
    model.trainer_spec.byte_fallback = kind == "BPE"
    model.normalizer_spec.remove_extra_whitespaces = kind != "BPE"
    types = model.SentencePiece
    for piece in first:
        model.pieces.add(piece=piece, type=types.UNKNOWN if piece == "<unk>" else types.CONTROL)
    for byte in range(256 if kind == "BPE" else 0):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=types.BYTE)
    for rank, piece in enumerate([*_WORDS, "▁the", "▁cat", "▁a", "▁", *_LETTERS], 1):
        model.pieces.add(piece=piece, score=-rank)
    return model.SerializeToString()


def _added(content, **flags):
    return dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False) | {
        "content": content,
        **flags,
    }


_LIST = {"vocab.txt": "\n".join(_WORD_PIECES) + "\n"}
_PAIRS = {"vocab.json": _numbered(_BYTES), "merges.txt": "\n".join(["#version: 0.2", *_MERGES]) + "\n"}
_LLAMA = {"tokenizer.model": _sentence_pieces("BPE", ["<unk>", "<s>", "</s>"])}
_T5 = {"spiece.model": _sentence_pieces("UNIGRAM", ["<pad>", "</s>", "<unk>"])}
_UNCASED = {
    "version": "1.0",
    "added_tokens": [],
    "truncation": {"direction": "Left", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordPiece", "vocab": _numbered(_WORD_PIECES), "unk_token": "[UNK]"}
    | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
}
_SPACED = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
    "model": {
        "type": "Unigram",
        "unk_id": 2,
        "vocab": [[each, -1.0] for each in ["<pad>", "</s>", "<unk>", "▁", *_LETTERS]],
    },
}
_COVID = {len(_WORD_PIECES): _added("covid", normalized=True)}

# The `model_type`, the files with the pieces, and tokenizer_config.json.
CASES = {
    "bert": ("bert", _LIST, {}),
    "bert-left": ("bert", _LIST, {"truncation_side": "left", "strip_accents": False, "tokenize_chinese_chars": False}),
    "bert-added": ("bert", _LIST, {"added_tokens_decoder": _COVID, "additional_special_tokens": ["<extra_id_1>"]}),
    "bert-added-older": ("bert", _LIST | {"added_tokens.json": {"covid": len(_WORD_PIECES)}}, {}),
    "bert-cased-beside-json": ("bert", {"tokenizer.json": _UNCASED}, {"do_lower_case": False}),
    "bert-one-segment": ("bert", _LIST, {"model_input_names": ["input_ids", "attention_mask"]}),
    "bert-as-stored": ("bert", {"tokenizer.json": _UNCASED}, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "distilbert": ("distilbert", _LIST | {"special_tokens_map.json": {"sep_token": "</s>"}}, {}),
    "mpnet": ("mpnet", _LIST, {}),
    "gpt2": ("gpt2", _PAIRS, {"clean_up_tokenization_spaces": True}),
    "gpt2-framed": ("gpt2", _PAIRS, {"add_prefix_space": True, "add_bos_token": True}),
    "roberta": ("roberta", _PAIRS, {"mask_token": {"__type": "AddedToken", **_added("<mask>", lstrip=True)}}),
    "qwen2": ("qwen2", _PAIRS, {}),
    "llama": ("llama", _LLAMA, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
    "llama-legacy": ("llama", _LLAMA, {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_eos_token": True}),
    "llama-unspaced": ("llama", _LLAMA, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    "mistral": ("mistral", _LLAMA, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}),
    "mistral-legacy": ("mistral", _LLAMA, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
    "t5": ("t5", _T5, {"extra_ids": 3, "clean_up_tokenization_spaces": True}),
    "t5-beside-json": ("t5", {"tokenizer.json": _SPACED}, {"extra_ids": 0}),
    "xlm-roberta": (
        "xlm-roberta",
        {"sentencepiece.bpe.model": _sentence_pieces("UNIGRAM", ["<unk>", "<s>", "</s>"])},
        {},
    ),
}

# A vocabulary of both languages, which lacks one of the source's pieces.
_JOINT = [
    "</s>",
    "<unk>",
    "<s>",
    ">>de<<",
    ">>fr<<",
    "ü",
    *_WORDS[:-1],
    "▁the",
    "▁cat",
    "▁a",
    "▁",
    *_LETTERS[:20],
    "<pad>",
]
_SOURCE = _sentence_pieces("UNIGRAM", ["<unk>", "<s>", "</s>"])
_MARIAN = {"source.spm": _SOURCE, "target.spm": _SOURCE, "vocab.json": _numbered(_JOINT)}
_M2M = {"sentencepiece.bpe.model": _SOURCE, "vocab.json": _numbered(_JOINT)}
_NLLB_PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", *_LETTERS[:26], "th", "the", "at", "cat", "▁cat", "▁the", "."]
_NLLB_CODES = ["eng_Latn", "deu_Latn", "fra_Latn"]
_NLLB = {
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [_added(each, special=True, id=at) for at, each in enumerate(_NLLB_CODES, len(_NLLB_PIECES))],
        "model": {"type": "BPE", "vocab": _numbered(_NLLB_PIECES), "merges": [*_MERGES[:4], "▁ cat", "▁ the"]},
    }
}
_NLLB_CONFIG = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": _NLLB_CODES}
# These take no pairs, and are tried on `SOURCES`.
TRANSLATORS = {
    "marian": ("marian", _MARIAN, {"source_lang": "en", "target_lang": "de"}),
    "m2m_100": (
        "m2m_100",
        _M2M,
        {"language_codes": "wmt21", "src_lang": "ha"}
        | {"additional_special_tokens": [f"__{code}__" for code in "en ha is ja cs ru zh de".split()]},
    ),
    "nllb": ("m2m_100", _NLLB, _NLLB_CONFIG),
    "nllb-legacy": ("m2m_100", _NLLB, _NLLB_CONFIG | {"legacy_behaviour": True, "src_lang": "deu_Latn"}),
}


def write(name, folder, **options):
    """`options` replace those of its tokenizer_config.json."""
    family, files, config = (CASES | TRANSLATORS)[name]
    for file, contents in (
        files | {"config.json": {"model_type": family}, "tokenizer_config.json": config | options}
    ).items():
        text = json.dumps(contents) if isinstance(contents, dict) else contents
        (folder / file).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def processor(folder, **settings):
    """That of an artifact with this tokenizer, whatever its model is."""
    usual = {"truncation": LIMIT, "prompt": "", "segments": 2, "classifies": "texts"}
    tokenizer = TokenizerFiles.beside(Config.read(folder, "config.json"))
    return Processor(assets(usual | {"end_tokens": [], "repetition_penalty": 1} | settings, tokenizer))
