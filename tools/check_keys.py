"""Lists the options of the installed transformers and sentence-transformers that dimc's tables of keys lack.

It needs the extra `bench`.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer import modules

from dimc.models import generation, sentences
from dimc.models.families import bart, encoders, gpt2, llama, modernbert, parakeet, t5, wav2vec2, whisper
from dimc.models.keys import Keys
from dimc.models.tokenizer import TOKENIZER_KEYS, classes
from dimc.models.tokenizer.ctc import CTC_TOKENIZER_KEYS

FAMILIES = {name: family.keys for name, family in (encoders.FAMILIES | llama.FAMILIES | bart.FAMILIES).items()}
FAMILIES |= {"gpt2": gpt2.KEYS, "modernbert": modernbert.KEYS, "t5": t5.KEYS}
FAMILIES |= {"wav2vec2": wav2vec2.KEYS, "whisper": whisper.KEYS}
FAMILIES |= dict.fromkeys(parakeet.FAMILIES, parakeet.KEYS | parakeet.encoder.ENCODER_KEYS)
# These come from other files, or from a caller.
NO_KEYS = {"self", "args", "kwargs", "vocab", "merges", "post_processor", "tokenizer_object"}
NO_KEYS |= {"tokenizer", "tokenizer_padding", "tokenizer_truncation"}
# Gemma 3's module also holds its model of images, which has another config.json.
NO_KEYS |= {"image_token_id", "mm_tokens_per_image", "text_config", "vision_config"}


def found(pattern: str, code: Any) -> set[str]:
    """The matches in its source, apart from the docstrings."""
    return set(re.findall(pattern, re.sub(r'(?s)""".*?"""', "", inspect.getsource(code))))


def parameters(kind: type) -> set[str]:
    """Of its constructor: the named ones, and those that it takes from its `kwargs`."""
    return {*inspect.signature(kind.__init__).parameters, *found(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', kind.__init__)}


def options() -> Iterator[tuple[str, Keys, set[str]]]:
    """What the libraries read from each file, with dimc's table for it."""
    for family, keys in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family)
        modeling = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        read = found(r'(?:\bconfig\.|attr\((?:self\.)?config, ")(\w+)\b(?!\()', modeling)
        yield f"config.json of {family}", keys, {*config.to_dict(), *config.attribute_map, *read}
    yield "generation_config.json", generation.GENERATION_KEYS, {*vars(transformers.GenerationConfig())}
    for name in ["PreTrainedTokenizerBase", "TokenizersBackend", *classes.CLASSES.keys() & dir(transformers)]:
        yield f"tokenizer_config.json of {name}", TOKENIZER_KEYS, parameters(getattr(transformers, name))
    yield "tokenizer_config.json of a CTC model", CTC_TOKENIZER_KEYS, parameters(transformers.Wav2Vec2CTCTokenizer)
    for name, module in {"Whisper": whisper.features, "Wav2Vec2": wav2vec2, "Parakeet": parakeet.features}.items():
        kind = getattr(transformers, f"{name}FeatureExtractor")
        yield f"preprocessor_config.json of {name}", module.FEATURE_KEYS, {*parameters(kind), *kind().to_dict()}
    decoding = inspect.getmodule(transformers.WhisperForConditionalGeneration.generate)
    read = found(r'(?:\bgeneration_config\.|attr\(generation_config, ")(?!json)(\w+)\b(?!\()', decoding)
    yield "generation_config.json of Whisper", generation.GENERATION_KEYS | whisper.DECODING_KEYS, read
    yield (
        "sentence_bert_config.json",
        sentences.TRANSFORMER_KEYS,
        parameters(modules.Transformer) - {"model_name_or_path"},
    )
    yield "Pooling/config.json", sentences.POOLING_KEYS, parameters(modules.Pooling)
    yield "Normalize/config.json", sentences.NORMALIZE_KEYS, parameters(modules.Normalize)
    for kind in (sentence_transformers.SentenceTransformer, sentence_transformers.CrossEncoder):
        readers = [each._parse_model_config for each in kind.__mro__ if "_parse_model_config" in vars(each)]
        read = {key for each in readers for key in found(r'model_config(?:\.get\(|\[)"(\w+)"', each)}
        yield f"config_sentence_transformers.json of {kind.__name__}", sentences.GENERAL_KEYS, read


def main() -> None:
    read = [(f"{file}: {key}", key in keys) for file, keys, names in options() for key in sorted(names - NO_KEYS)]
    if lacking := [name for name, is_known in read if not is_known]:
        sys.exit("\n".join(["error: the tables lack", *lacking]))
    print(f"the tables have all {len(read)} keys")


if __name__ == "__main__":
    main()
