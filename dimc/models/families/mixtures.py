"""The feed-forward blocks of Mixtral and Qwen3-MoE, and the two forms in which checkpoints store their experts."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.models.config import Config
from dimc.models.keys import Keys
from dimc.models.pretrained import Tensors
from dimc.support.lazy_weights import Weight, stacked, unstacked, viewed

MIXTRAL_KEYS = Keys(
    honoured="num_local_experts num_experts num_experts_per_tok",
    harmless="router_aux_loss_coef router_jitter_noise output_router_logits",
    refused={"layer_types": [], "attention_bias": [False], "mlp_bias": [False]},
)
QWEN_KEYS = Keys(
    honoured=f"{MIXTRAL_KEYS.honoured} moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers",
    harmless=MIXTRAL_KEYS.harmless,
    refused={"layer_types": []},
)
# What a Mixtral that stores each expert apart calls the three matrices.
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def feed_forwards(
    config: Config, family: str, width: rf.Dim, activation: Callable[[rf.Tensor], rf.Tensor], dense: Callable[[], Any]
) -> list[Any]:
    """Build each layer's feed-forward block. Qwen3-MoE may have `dense` ones among its mixtures."""
    is_qwen = family == "qwen3_moe"
    experts = rf.Dim(_expert_count(config, 128 if is_qwen else 8), name="experts")
    if (active := config.count("num_experts_per_tok", 8 if is_qwen else 2)) > experts.size:
        raise config.error("num_experts_per_tok", f"there are only {experts.size} experts")
    hidden = (
        config.dim("moe_intermediate_size", "hidden", 768) if is_qwen else config.dim("intermediate_size", "hidden")
    )
    normalize = not is_qwen or config.get("norm_topk_prob", False)
    period = config.count("decoder_sparse_step", 1)
    return [
        rf.MixtureOfExperts(
            width, ff_dim=hidden, experts=experts, active=active, activation=activation, normalize=normalize
        )
        if (at + 1) % period == 0 and at not in config.get("mlp_only_layers", [])
        else dense()
        for at in range(config.count("num_hidden_layers"))
    ]


def _expert_count(config: Config, default: int) -> int:
    """Read the number of experts. Each family takes the other's name for it too."""
    count = config.count("num_experts", config.count("num_local_experts", default))
    if config.count("num_local_experts", count) != count:
        raise config.error("num_local_experts", f"its num_experts is {count}")
    return count


def with_stacked_experts(blocks: Sequence[Any], tensors: Tensors) -> Tensors:
    """Stack the experts' matrices as `rf.SegmentedLinear` holds them, under the names that a dense block's have."""
    tensors = {name.replace(".block_sparse_moe.", ".mlp."): each for name, each in tensors.items()}
    for number, block in enumerate(blocks):
        for part in _NUMBERED if isinstance(block, rf.MixtureOfExperts) else ():
            matrices = _matrices(tensors, f"layers.{number}.mlp.experts", part, block)
            tensors[f"layers.{number}.mlp.{part}.weight"] = stacked(matrices).transpose((0, 2, 1))
    return tensors


def _matrices(tensors: Tensors, path: str, part: str, block: rf.MixtureOfExperts) -> Sequence[Weight]:
    """Return the matrix of each expert, as [out, in]."""
    count = block.experts.size
    layer = block.down if part == "down_proj" else block.up
    rows = layer.out_dim.size
    depth = layer.in_dim.size
    if f"{path}.gate_up_proj" not in tensors:
        name = _NUMBERED[part] if f"{path}.0.w1.weight" in tensors else part
        return [_tensor(tensors, f"{path}.{expert}.{name}.weight", (rows, depth)) for expert in range(count)]
    if part == "down_proj":
        return unstacked(_tensor(tensors, f"{path}.down_proj", (count, rows, depth)))
    half = itemgetter(slice(rows) if part == "gate_proj" else slice(rows, None))
    return [
        viewed(each, half) for each in unstacked(_tensor(tensors, f"{path}.gate_up_proj", (count, 2 * rows, depth)))
    ]


def _tensor(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight:
    if name not in tensors or tensors[name].shape != shape:
        problem = f"{name} has the shape {tensors[name].shape}, not {shape}" if name in tensors else f"it lacks {name}"
        raise DimcError(f"the checkpoint does not fit its config.json: {problem}")
    return tensors[name]
