"""What the files of sentence-transformers say: how tokens become one embedding, and how long a text may be."""

from collections.abc import Callable
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.models.config import Config, read_json

Pool = Callable[[rf.Tensor, rf.Dim], rf.Tensor]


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
    """Without those files, an embedding is the mean."""
    modules = _modules(config)
    modes = _modes(config.beside(f"{modules['Pooling']}/config.json")) if modules else ["mean"]

    def pool(hidden: rf.Tensor, time: rf.Dim, width: rf.Dim) -> rf.Tensor:
        pieces = [(_MODES[mode][1](hidden, time), width) for mode in modes]
        embedding, features = rf.concat(*pieces) if len(pieces) > 1 else pieces[0]
        if "Normalize" not in modules:
            return embedding
        return embedding / rf.maximum(rf.sqrt(rf.reduce_sum(rf.square(embedding), axis=features)), 1e-12)

    return pool


def _modules(config: Config) -> dict[str, str]:
    """The folder of each kind of module."""
    path = config.folder / "modules.json"
    try:
        modules = [
            (each["type"].rpartition(".")[2], each["path"]) for each in (read_json(path) if path.exists() else [])
        ]
    except (KeyError, TypeError, AttributeError):
        raise DimcError(f'{path} is not a list of modules, each with its "type" and "path"') from None
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"]:  # A cross-encoder's.
        return {}
    if kinds and kinds not in _CHAINS:
        raise DimcError(f"modules.json has {', '.join(kinds)}; dimc supports Transformer, Pooling and then Normalize")
    return dict(modules)


def _modes(config: Config) -> list[str]:
    if not config.options:
        raise DimcError(f"modules.json names a pooling module, but {config.folder / config.name} is missing")
    if config.beside("config_sentence_transformers.json").options.get("default_prompt_name"):
        config.require("include_prompt", True)
    if "pooling_mode" in config.options:
        return [config.choice("pooling_mode", _MODES)]
    return [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}", mode == "mean")] or [
        "mean"
    ]


def settings(config: Config, longest: int) -> dict[str, Any]:
    own = config.beside("sentence_bert_config.json")
    general = config.beside("config_sentence_transformers.json")
    # A tokenizer without a limit has a huge number there.
    limit = config.beside("tokenizer_config.json").get("model_max_length", float(longest))
    return {
        "truncation": int(min(own.get("max_seq_length", limit), longest)),
        "lowercase": own.get("do_lower_case", False),
        "prompt": general.within("prompts").get(general.get("default_prompt_name", ""), ""),
    }
