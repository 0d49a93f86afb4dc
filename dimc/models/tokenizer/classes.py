"""The rules of each `tokenizer_class`, as the steps that the library `tokenizers` is to run.

transformers takes only the pieces from a tokenizer.json, and the rest from the class and tokenizer_config.json. The
steps are named in the library's file format, which its versions share, while their Python classes differ.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dimc.errors import DimcError
from dimc.models.config import Config
from dimc.models.tokenizer import added, vocabulary
from dimc.models.tokenizer.vocabulary import Pieces

Description = dict[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_QWEN_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def _unknown(config: Config, pieces: Pieces) -> str:
    unknown = added.named(config).get("unk_token", {}).get("content")
    if unknown not in pieces.numbers:
        raise DimcError(f"the vocabulary in {config.folder} lacks its unk_token {unknown}")
    return str(unknown)


def _word_pieces(config: Config, pieces: Pieces) -> Description:
    unknown = _unknown(config, pieces)
    limits = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.choice("strip_accents", [None, True, False]),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": pieces.numbers, "unk_token": unknown, **limits},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _bytes(config: Config, pieces: Pieces) -> Description:
    step = {"type": "ByteLevel", "add_prefix_space": config.get("add_prefix_space", False), "trim_offsets": True}
    model = {"type": "BPE", "vocab": pieces.numbers, "merges": pieces.merges}
    return {"pre_tokenizer": step, "model": model, "decoder": step}


def _qwen(config: Config, pieces: Pieces) -> Description:
    plain = _bytes(config, pieces)
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [words, plain["pre_tokenizer"] | {"use_regex": False}]
    return plain | {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _llama(config: Config, pieces: Pieces) -> Description:
    decoders: list[Description] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    scheme = "never"
    if config.get("add_prefix_space", True):
        scheme = "always" if config.get("legacy", False) else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    options = {"fuse_unk": True, "byte_fallback": True}
    return {
        "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False},
        "model": {"type": "BPE", "vocab": pieces.numbers, "merges": pieces.merges, **options},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _mistral(config: Config, pieces: Pieces) -> Description:
    """Describe Mistral's tokenizer.

    Unless it is told otherwise, it adds a space even to a text that begins with one, as SentencePiece does.
    """
    steps = _llama(config, pieces)
    if not config.get("legacy", True) or not config.get("add_prefix_space", True):
        return steps
    spaces = [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ]
    return steps | {"normalizer": {"type": "Sequence", "normalizers": spaces}, "pre_tokenizer": None}


def _gemma(config: Config, pieces: Pieces) -> Description:
    steps = _llama(replace(config, options={"add_prefix_space": False}), pieces)
    steps["model"]["unk_token"] = added.named(config).get("unk_token", {}).get("content")
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    return steps | {"normalizer": spaces, "pre_tokenizer": None}


def _unigram(pieces: Pieces, unknown: int, scheme: str) -> Description:
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
    table = pieces.normalization
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "vocab": pieces.scored, "unk_id": unknown, "byte_fallback": False},
        "decoder": spaces,
    }


def _t5(_: Config, pieces: Pieces) -> Description:
    return _unigram(pieces, 2, "always")


def _xlm_roberta(config: Config, pieces: Pieces) -> Description:
    return _unigram(pieces, 3, "always" if config.get("add_prefix_space", True) else "never")


def _nllb(config: Config, pieces: Pieces) -> Description:
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": True}
    normalizers = [
        {"type": "Precompiled", "precompiled_charsmap": pieces.normalization},
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    ]
    options = {"unk_token": _unknown(config, pieces), "fuse_unk": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if pieces.normalization else None,
        "pre_tokenizer": spaces,
        "model": {"type": "BPE", "vocab": pieces.numbers, "merges": pieces.merges, **options},
        "decoder": spaces,
    }


def _renumbered(config: Config, pieces: Pieces) -> Description:
    """Describe a tokenizer that renumbers SentencePiece's pieces.

    These steps only look pieces up and join them, since SentencePiece itself splits a text.
    """
    decoders = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "Fuse"},
        {"type": "Replace", "pattern": {"Regex": r"\A\s+|\s+\z"}, "content": ""},
    ]
    return {
        "model": {"type": "WordLevel", "vocab": pieces.numbers, "unk_token": _unknown(config, pieces)},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


@dataclass(frozen=True)
class ClassRules:
    """The rules of one tokenizer class of transformers.

    `read` gives the pieces where there is no tokenizer.json, and `tokens` are the class's default options.

    `templates` say which special tokens stand around a text A and around a pair. After a | comes the second segment.
    Without them, the checkpoint decides. A `splitter` is the file of a SentencePiece model that has to run as it is.
    """

    kind: str
    read: Callable[[Config], Pieces | None]
    steps: Callable[[Config, Pieces], Description]
    tokens: Mapping[str, Any]
    templates: tuple[str, str] | None = None
    splitter: str | None = None


def _roles(**tokens: Any) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in tokens.items()}


_BERT_TOKENS = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_FAIRSEQ_TOKENS = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_MPNET_TOKENS = _FAIRSEQ_TOKENS | _roles(unk="[UNK]", mask={"content": "<mask>", "lstrip": True})
_T5_TOKENS = _roles(eos="</s>", unk="<unk>", pad="<pad>") | {"extra_ids": 100}
_GEMMA_TOKENS = _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_END = "<|endoftext|>"
_FAIRSEQ_TEMPLATES = ("cls A sep", "cls A sep sep B sep")
_BERT = ClassRules("WordPiece", vocabulary.word_pieces, _word_pieces, _BERT_TOKENS, ("cls A sep", "cls A sep | B sep"))
_GPT2 = ClassRules("BPE", vocabulary.byte_pairs, _bytes, _roles(bos=_END, eos=_END, unk=_END))
_ROBERTA = replace(_GPT2, tokens=_FAIRSEQ_TOKENS, templates=_FAIRSEQ_TEMPLATES)
_LLAMA = ClassRules("BPE", vocabulary.llama_pieces, _llama, _roles(bos="<s>", eos="</s>", unk="<unk>"))
_ENDED = ("A eos", "A B eos")
_MARIAN_TOKENS = _roles(eos="</s>", unk="<unk>", pad="<pad>")
_MARIAN = ClassRules("WordLevel", vocabulary.listed_pieces, _renumbered, _MARIAN_TOKENS, _ENDED, "source.spm")
_NLLB_TOKENS = _FAIRSEQ_TOKENS | _roles(mask={"content": "<mask>", "lstrip": True, "normalized": True})

WITH_SEGMENTS = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer")
CLASSES = {
    **dict.fromkeys(WITH_SEGMENTS, _BERT),
    **dict.fromkeys(["GPT2Tokenizer", "WhisperTokenizer"], _GPT2),
    **dict.fromkeys(["RobertaTokenizer", "BartTokenizer", "LongformerTokenizer"], _ROBERTA),
    "MPNetTokenizer": replace(_BERT, tokens=_MPNET_TOKENS, templates=_FAIRSEQ_TEMPLATES),
    "Qwen2Tokenizer": replace(_GPT2, steps=_qwen, tokens=_roles(eos=_END, unk=_END, pad=_END)),
    "LlamaTokenizer": _LLAMA,
    "MistralTokenizer": replace(_LLAMA, steps=_mistral),
    "GemmaTokenizer": ClassRules("BPE", lambda _: None, _gemma, _GEMMA_TOKENS),
    "MarianTokenizer": _MARIAN,
    "M2M100Tokenizer": replace(
        _MARIAN, tokens=_MARIAN_TOKENS | _roles(bos="<s>", sep="</s>"), splitter="sentencepiece.bpe.model"
    ),
    "NllbTokenizer": ClassRules("BPE", lambda _: None, _nllb, _NLLB_TOKENS, _ENDED),
    "T5Tokenizer": ClassRules("Unigram", vocabulary.t5_pieces, _t5, _T5_TOKENS, ("A eos", "A eos B eos")),
    "XLMRobertaTokenizer": ClassRules(
        "Unigram", vocabulary.xlm_roberta_pieces, _xlm_roberta, _FAIRSEQ_TOKENS, ("bos A eos", "bos A eos eos B eos")
    ),
}
# These have no rules of their own but those that they save in tokenizer.json.
AS_STORED = ("TokenizersBackend", "PreTrainedTokenizer", "CodeLlamaTokenizer", "GPTNeoXTokenizer")
# By the `model_type`, for a checkpoint that names no class.
_DEFAULTS = {
    "bart": "BartTokenizer",
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "m2m_100": "M2M100Tokenizer",
    "marian": "MarianTokenizer",
    "mpnet": "MPNetTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "whisper": "WhisperTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def chosen(name: str, family: str, stored: Config) -> str:
    """Return the tokenizer class that applies to a checkpoint. `name` is the one that it names, or empty."""
    if family == "qwen2" or not name:  # Distilled checkpoints of Qwen2 name their teacher's class.
        name = _DEFAULTS.get(family, AS_STORED[0] if stored.options else "LlamaTokenizer")
    if not stored.options and family == "mistral" and name == "LlamaTokenizer":
        return "MistralTokenizer"
    if not stored.options or name not in CLASSES or CLASSES[name].splitter:
        return name
    is_misnamed = name == "LlamaTokenizer" and stored.within("decoder").get("type", "") == "ByteLevel"
    # The later format says in another way which tokens stand around a text, so it cannot be mixed with these steps.
    is_later = stored.get("version", "1.0") != "1.0" and not CLASSES[name].templates
    is_misnamed |= family in ("mistral", "modernbert", "phi3")
    is_as_stored = is_misnamed or is_later or vocabulary.of(stored).kind != CLASSES[name].kind
    return AS_STORED[0] if is_as_stored else name


def described(
    rules: ClassRules, config: Config, stored: Config, pieces: Pieces, tokens: list[added.Token]
) -> Description:
    """Build the whole tokenizer.json."""
    numbers = {each["content"]: each["id"] for each in tokens}
    roles = {name.removesuffix("_token"): each["content"] for name, each in added.named(config).items()}
    templates = rules.templates
    if not templates and not stored.options:
        bos, eos = (role if role in roles and config.get(f"add_{role}_token", False) else "" for role in ("bos", "eos"))
        templates = (f"{bos} A {eos}", f"{bos} A {eos} | {bos} B {eos}")
    post_processor = (
        _post_processor(config, templates, roles, numbers) if templates else stored.options.get("post_processor")
    )
    return {"version": "1.0", "added_tokens": tokens, "post_processor": post_processor, **rules.steps(config, pieces)}


def _post_processor(
    config: Config, templates: tuple[str, str], roles: Mapping[str, str], numbers: Mapping[str, int]
) -> Description:
    used = sorted(set(" ".join(templates).split()) - {"A", "B", "|"})
    for role in used:
        if role not in roles:
            raise config.error(f"{role}_token", "its tokenizer_class needs that token")
    single, pair = (
        [
            {"SpecialToken" if part in used else "Sequence": {"id": part, "type_id": segment}}
            for segment, parts in enumerate(template.split("|"))
            for part in parts.split()
        ]
        for template in templates
    )
    special = {role: {"id": role, "ids": [numbers[roles[role]]], "tokens": [roles[role]]} for role in used}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
