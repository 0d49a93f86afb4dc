"""Joins a checkpoint's tokenizer files into one tokenizer.json, which gives the tokens of transformers."""

from dataclasses import dataclass, replace
from typing import Any, Self

from dimc.models.config import Config
from dimc.models.keys import Keys
from dimc.models.tokenizer import added, classes, vocabulary
from dimc.models.tokenizer.classes import Description
from dimc.models.tokenizer.languages import languages, with_language_tokens

TOKENIZER_KEYS = Keys(
    honoured="""
        tokenizer_class *_token added_tokens_decoder additional_special_tokens extra_special_tokens extra_ids
        model_specific_special_tokens do_lower_case strip_accents tokenize_chinese_chars add_prefix_space legacy
        model_max_length max_len truncation_side model_input_names clean_up_tokenization_spaces* chat_template
        chat_control_tokens src_lang tgt_lang legacy_behaviour language_codes
    """,
    # The last two lines are of a single call of the tokenizer, and its caller gives them anew.
    harmless="""
        _* *_file name_or_path backend is_local local_files_only from_slow use_fast verbose files_loaded processor_class
        errors trim_offsets vocab_size use_default_system_prompt spaces_between_special_tokens response_schema
        response_template sanitize_control_tokens do_basic_tokenize never_split keep_accents trust_remote_code
        unk_id source_lang target_lang *_spm num_madeup_words
        max_length stride truncation truncation_strategy language task predict_timestamps
        padding padding_side pad_to_multiple_of pad_token_type_id return_attention_mask
    """,
    refused={
        "auto_map": [{}],
        "fast_tokenizer_files": [[]],
        "fix_mistral_regex": [False],
        "init_inputs": [[]],
        "separate_vocabs": [False],
        "sp_model_kwargs": [{}],
        "split_special_tokens": [False],
    },
)


@dataclass(frozen=True)
class TokenizerFiles:
    """The files of a checkpoint's tokenizer.

    `config` is tokenizer_config.json with the special tokens of all files, and `stored` is tokenizer.json.
    """

    config: Config
    stored: Config
    class_name: str

    @classmethod
    def beside(cls, model: Config) -> Self:
        config = model.beside("tokenizer_config.json")
        if "added_tokens_decoder" not in config.options:  # Only then does transformers read the older file.
            config = replace(config, options={**config.options, **config.beside("special_tokens_map.json").options})
        stored = config.beside("tokenizer.json")
        name = config.get("tokenizer_class", model.get("tokenizer_class", "")).removesuffix("Fast")
        name = classes.chosen(name, model.get("model_type", ""), stored)
        has_splitter = name in classes.CLASSES and classes.CLASSES[name].splitter
        return cls(config, replace(stored, options={}) if has_splitter else stored, name)

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of each named token, such as `eos_token`."""
        return {name: token["content"] for name, token in added.named(self._with_defaults).items()}

    @property
    def refusal(self) -> str | None:
        """Why dimc cannot tokenize for this checkpoint, whose functions still take token ids."""
        if self.class_name in classes.CLASSES or self.class_name in classes.AS_STORED:
            return None
        return f"dimc does not support its tokenizer_class {self.class_name}"

    @property
    def gives_segments(self) -> bool:
        """Whether the model gets `token_type_ids`, which tell the two texts of a pair apart."""
        default = ["token_type_ids"] if self.class_name in classes.WITH_SEGMENTS else []
        return "token_type_ids" in self.config.get("model_input_names", default)

    def description(self) -> Description | None:
        """The tokenizer.json of the artifact, or None if the checkpoint has no vocabulary."""
        TOKENIZER_KEYS.checked(self.config)
        config = with_language_tokens(self.class_name, self._with_defaults)
        rules = classes.CLASSES.get(self.class_name)
        if not rules:
            stored = dict(self.stored.options)
            return (
                stored | {"added_tokens": added.tokens(config, self.stored, vocabulary.of(self.stored))}
                if stored
                else None
            )
        pieces = vocabulary.of(self.stored) if self.stored.options else rules.read(config)
        if not pieces:
            return None
        tokens = added.tokens(config, self.stored, pieces)
        return classes.described(rules, config, self.stored, pieces, tokens)

    def splitter(self) -> bytes | None:
        """The SentencePiece model that splits texts, if its class has one."""
        rules = classes.CLASSES.get(self.class_name)
        if not rules or not rules.splitter:
            return None
        return bytes(vocabulary.sentence_piece_model(self.config.folder / rules.splitter).SerializeToString())

    def settings(self, description: Description) -> dict[str, Any]:
        """Return the settings for what `dimc.Pipeline` does that a tokenizer.json cannot express."""
        config = self.config
        side = self.stored.within("truncation").get("direction", "Right").lower()
        is_forced = config.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", False)
        can_clean = is_forced or "merges" not in description["model"]
        spoken = languages(self.class_name, self._with_defaults, description)
        return {
            "truncation_side": config.choice("truncation_side", ["left", "right"], side),
            "cleans_up_spaces": can_clean and config.get("clean_up_tokenization_spaces", False),
            "control_tokens": [*map(str, config.get("chat_control_tokens", list[str]()))],
            **({"languages": spoken} if spoken else {}),
        }

    @property
    def _with_defaults(self) -> Config:
        rules = classes.CLASSES.get(self.class_name)
        return replace(self.config, options={**(rules.tokens if rules else {}), **self.config.options})
