"""The functions of an imported model that takes audio."""

import math
from functools import partial

import numpy as np
import torch
import transformers

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Spec, export
from dimc.models.tokenizer.ctc import spelling
from dimc.pytorch.checkpoints.network import Functions, ImportedNetwork
from dimc.pytorch.checkpoints.pooling import pooled_functions, pooled_outputs

_PROBE_SECONDS = (1.1, 1.7)


def functions(network: ImportedNetwork) -> Functions:
    """Import an audio model's functions.

    They take a waveform where the model does. Otherwise they take what its feature extractor makes.
    """
    extractor = transformers.AutoFeatureExtractor.from_pretrained(network.config.folder, trust_remote_code=False)
    name = network.module.main_input_name
    rate = extractor.sampling_rate
    probes = (np.random.default_rng(0).standard_normal(int(each * rate), np.float32) for each in _PROBE_SECONDS)
    example, other = (np.asarray(extractor(each, sampling_rate=rate)[name], np.float32) for each in probes)
    ragged = [at for at, size in enumerate(example.shape) if size != other.shape[at]]
    program = network.traced(partial(pooled_outputs, network), {name: torch.tensor(example)}, {name: ragged})
    batch = rf.Dim(name="batch")
    if type(extractor) is not transformers.Wav2Vec2FeatureExtractor:
        dims = [
            rf.Dim(name="time", over=batch) if at in ragged else rf.Dim(size) for at, size in enumerate(example.shape)
        ]
        spec = Spec([batch, *dims[1:]], "float32")
        exports, settings = pooled_functions(network, "audio", "features", spec, lambda x: program(**{name: x}))
        return exports, settings | {"unprepared": type(extractor).__name__}

    def run(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        normalized = rf.normalize(audio, axis=audio.dims[-1], epsilon=1e-7) if extractor.do_normalize else audio
        return program(**{name: normalized.copy_transpose(audio.dims)})

    spec = Spec([batch, rf.Dim(name="samples", over=batch)], "float32")
    if network.head != "ForCTC":
        exports, settings = pooled_functions(network, "audio", "audio", spec, run)
        return exports, settings | {"sampling_rate": rate}
    letters = spelling(network.config)

    @export({"audio": spec}, model=network)
    def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        logits = run(audio)["logits"]
        _, time, labels = logits.dims
        tokens, _ = rf.ctc_greedy_decode(
            logits, in_spatial_dim=time, wb_target_dim=labels, blank_index=letters["blank"]
        )
        return {"tokens": tokens, "logits": logits}

    ratio = getattr(network.module.config, "adapter_stride", 1) ** _adapter_layers(network.module.config)
    stride = math.prod(network.module.config.conv_stride) * ratio
    return [transcribe], {"sampling_rate": rate, "ctc": letters | {"stride": stride}}


def _adapter_layers(config: transformers.PreTrainedConfig) -> int:
    return int(config.num_adapter_layers) if getattr(config, "add_adapter", False) else 0
