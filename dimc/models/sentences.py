"""What the files of sentence-transformers say: how tokens become one embedding, and how long a text may be."""

from collections.abc import Callable
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.models.config import Config, read_json
from dimc.models.keys import Keys

Pool = Callable[[rf.Tensor, rf.Dim], rf.Tensor]

# The keys of config_sentence_transformers.json.
GENERAL_KEYS = Keys(
    honoured="prompts default_prompt_name truncate_dim activation_fn",
    harmless="__version__ similarity_fn_name keep_in_fp32_modules requirements",
    refused={"model_type": ["SentenceTransformer", "CrossEncoder"]},
)
# The keys of sentence_bert_config.json.
TRANSFORMER_KEYS = Keys(
    honoured="max_seq_length do_lower_case processor_kwargs modality_config",
    harmless="backend revision unpad_inputs",
    refused={
        "transformer_task": ["feature-extraction", "sequence-classification"],
        "module_output_name": ["token_embeddings", "scores"],
        "tokenizer_name_or_path": [],
        "query_length": [],
        "document_length": [],
        "query_expansion": [],
        "processing_kwargs": [{}],
        **{
            key: [{}, {"trust_remote_code": True}, {"trust_remote_code": False}]
            for key in ("model_kwargs", "model_args", "config_kwargs", "config_args")
        },
    },
    aliases={"tokenizer_args": "processor_kwargs"},
)
POOLING_KEYS = Keys(honoured="pooling_mode pooling_mode_* include_prompt", harmless="*embedding_dimension")
NORMALIZE_KEYS = Keys(refused={key: ["sentence_embedding"] for key in ("module_input_name", "module_output_name")})
# Early checkpoints named the file of their Transformer module after the family.
_TRANSFORMER_FILES = [f"sentence_{each}_config.json" for each in ("bert", "roberta", "distilbert", "xlm-roberta")]
_ACTIVATIONS = {
    f"torch.nn.{module}{name}": name.lower()
    for name, home in {
        "Identity": "linear",
        "Sigmoid": "activation",
        "Softmax": "activation",
        "Tanh": "activation",
    }.items()
    for module in ("", f"modules.{home}.")
}


def _mean(hidden: rf.Tensor, time: rf.Dim) -> rf.Tensor:
    return rf.reduce_mean(hidden, axis=time)


def _weighted_mean(hidden: rf.Tensor, time: rf.Dim) -> rf.Tensor:
    weights = rf.cast(rf.range_over_dim(time) + 1, "float32")
    return rf.reduce_sum(hidden * weights, axis=time) / rf.maximum(rf.reduce_sum(weights, axis=time), 1e-9)


# Each mode with the flag that older files have for it, in the order in which those are joined.
_MODES: dict[str, tuple[str, Pool]] = {
    "cls": ("cls_token", lambda hidden, time: rf.gather(hidden, indices=0, axis=time)),
    "max": ("max_tokens", lambda hidden, time: rf.reduce_max(hidden, axis=time)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, time: _mean(x, time) * rf.sqrt(time.get_size_tensor())),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda hidden, time: rf.gather(hidden, indices=-1, axis=time)),
}
_CHAINS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])


def pooling(config: Config) -> Callable[[rf.Tensor, rf.Dim, rf.Dim], rf.Tensor]:
    """Return the pooling that the files of sentence-transformers describe.

    Without those files, an embedding is the mean.
    """
    modules = _modules(config)
    modes = _modes(config.beside(f"{modules['Pooling']}/config.json")) if modules else ["mean"]
    if "Normalize" in modules:
        NORMALIZE_KEYS.checked(config.beside(f"{modules['Normalize']}/config.json"))
    general = config.beside("config_sentence_transformers.json")
    kept = None if general.options.get("truncate_dim") is None else general.count("truncate_dim")

    def pool(hidden: rf.Tensor, time: rf.Dim, width: rf.Dim) -> rf.Tensor:
        pieces = [(_MODES[mode][1](hidden, time), width) for mode in modes]
        embedding, features = rf.concat(*pieces) if len(pieces) > 1 else pieces[0]
        if "Normalize" in modules:
            embedding /= rf.maximum(rf.sqrt(rf.reduce_sum(rf.square(embedding), axis=features)), 1e-12)
        # sentence-transformers cuts last of all, and does not normalise again.
        return rf.slice(embedding, axis=features, size=kept)[0] if kept and kept < features.size else embedding

    return pool


def has_pooling(config: Config) -> bool:
    return bool(_modules(config))


def _modules(config: Config) -> dict[str, str]:
    """Read modules.json, and return the folder of each kind of module. It is empty for a model without pooling."""
    path = config.folder / "modules.json"
    try:
        modules = [(_kind(each["type"]), each["path"]) for each in (read_json(path) if path.exists() else [])]
    except (KeyError, TypeError, AttributeError):
        raise DimcError(f'{path} is not a list of modules, each with its "type" and "path"') from None
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"]:  # A cross-encoder's.
        return {}
    if kinds and kinds not in _CHAINS:
        raise DimcError(f"modules.json has {', '.join(kinds)}; dimc supports Transformer, Pooling and then Normalize")
    return dict(modules)


def _kind(name: str) -> str:
    """Return the kind of a sentence-transformers module.

    A class of the checkpoint's own keeps its whole name, and so is refused.
    """
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _modes(config: Config) -> list[str]:
    if not config.options:
        raise DimcError(f"modules.json names a pooling module, but {config.folder / config.name} is missing")
    if config.beside("config_sentence_transformers.json").options.get("default_prompt_name"):
        config.require("include_prompt", True)
    POOLING_KEYS.checked(config)
    if "pooling_mode" not in config.options:
        return [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}", False)] or ["mean"]
    given = config.options["pooling_mode"]
    modes = given if isinstance(given, list) else [given]
    if not modes or not all(mode in [*_MODES] for mode in modes):
        raise config.error("pooling_mode", f"dimc supports one or a list of {', '.join(_MODES)}")
    return modes


def score_function(config: Config) -> str | None:
    """The activation that a cross-encoder names, in any of the three places that it has had."""
    for place, key in [
        (config.beside("config_sentence_transformers.json"), "activation_fn"),
        (config.within("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]:
        if place.options.get(key):
            return _ACTIVATIONS[place.choice(key, _ACTIVATIONS)]
    return None


def settings(config: Config, longest: int) -> dict[str, Any]:
    """Read how sentence-transformers would prepare a text for this model."""
    files = [*map(config.beside, _TRANSFORMER_FILES)]
    own = TRANSFORMER_KEYS.checked(next((each for each in files if each.options), files[0]))
    general = GENERAL_KEYS.checked(config.beside("config_sentence_transformers.json"))
    overrides = own.within("processor_kwargs")
    for key in overrides.options.keys() - {"model_max_length", "trust_remote_code"}:
        raise overrides.error(key, "dimc supports it only in tokenizer_config.json")
    if own.within("modality_config").options.keys() - {"text"}:
        raise own.error("modality_config", 'dimc supports only "text"')
    text = own.within("modality_config").within("text")
    text.require("method", "forward")
    text.choice("method_output_name", ["last_hidden_state", "logits"], "logits")
    tokenizer = config.beside("tokenizer_config.json")
    # A tokenizer without a limit has a huge number there.
    limit = tokenizer.get("model_max_length", tokenizer.get("max_len", float(longest)))
    prompts = general.within("prompts")
    name = general.get("default_prompt_name", "")
    if name not in ("", "query", "document", *prompts.options):
        raise general.error("default_prompt_name", "its prompts have none of that name")
    return {
        "truncation": int(min(overrides.get("model_max_length", own.get("max_seq_length", limit)), longest)),
        "lowercase": own.get("do_lower_case", False),
        "prompt": prompts.get(name, ""),
    }
