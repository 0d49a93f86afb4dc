"""Parakeet, with a CTC head or with a transducer."""

from dataclasses import replace
from functools import partial

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Spec, export
from dimc.models.config import Config
from dimc.models.families.parakeet.encoder import ENCODER_KEYS, ENCODER_NAMES, FastConformer, as_matrix
from dimc.models.families.parakeet.features import NormalizedLogMel
from dimc.models.families.parakeet.transducer import TRANSDUCER_NAMES, Transducer
from dimc.models.generation import OLDER_KEYS
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.pretrained import Pretrained, Tensors
from dimc.models.tokenizer.ctc import piece_spelling

FAMILIES = {"parakeet_ctc": "ParakeetForCTC", "parakeet_rnnt": "ParakeetForRNNT", "parakeet_tdt": "ParakeetForTDT"}
KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(
        honoured="""
            encoder_config vocab_size pad_token_id blank_token_id decoder_hidden_size num_decoder_layers hidden_act
            max_symbols_per_step durations
        """,
        harmless="ctc_*",
    )
)


class ParakeetCtc(rf.Module):
    def __init__(self, encoder: FastConformer, vocab: rf.Dim) -> None:
        self.encoder = encoder
        self.ctc_head = rf.Linear(encoder.dims.width, vocab)


def build(config: Config) -> Pretrained:
    """Build Parakeet with the head that its configuration names."""
    family = config.choice("model_type", FAMILIES)
    config.architecture([FAMILIES[family]])
    config = KEYS.checked(config)
    own = ENCODER_KEYS.checked(config.within("encoder_config"))
    encoder = FastConformer(replace(own, options={"num_attention_heads": 8, **own.options}))
    features = NormalizedLogMel(config, encoder.subsampling.mels)
    batch = rf.Dim(name="batch")
    samples = rf.Dim(name="samples", over=batch)
    specs = {"audio": Spec([batch, samples], "float32")}
    decoding = piece_spelling(config) | {"stride": features.step * encoder.subsampling.factor}
    settings = {"sampling_rate": features.sampling_rate}

    if family == "parakeet_ctc":
        vocab = config.dim("vocab_size", "vocab", 1025)
        blank = config.get("pad_token_id", 1024)
        if blank not in range(vocab.size):
            raise config.error("pad_token_id", "that is the blank, and so must be one of the model's labels")
        model = ParakeetCtc(encoder, vocab)

        @export(specs, model=model)
        def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
            encoded, time = encoder(*features(audio, samples))
            logits = model.ctc_head(encoded).copy_transpose([batch, time, vocab])
            return {"tokens": rf.ctc_greedy_decode(logits, in_spatial_dim=time, blank_index=blank)[0], "logits": logits}

        ctc = {"ctc": decoding | {"blank": blank}}
        return Pretrained(model, [transcribe], settings | ctc, "model.", ENCODER_NAMES, partial(_prepared, encoder))

    transducer = Transducer(config, encoder, _durations(config) if family == "parakeet_tdt" else [])

    @export(specs, model=transducer)  # type: ignore[no-redef]
    def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        return transducer.greedy(*encoder(*features(audio, samples)))

    names = ENCODER_NAMES | TRANSDUCER_NAMES
    return Pretrained(
        transducer, [transcribe], settings | {"transducer": decoding}, "model.", names, transducer.prepared
    )


def _durations(config: Config) -> list[int]:
    durations = config.get("durations", [0, 1, 2, 3, 4])
    if not durations or not all(isinstance(each, int) and 0 <= each < 2**16 for each in durations):
        raise config.error("durations", "expected numbers of frames")
    return durations


def _prepared(encoder: FastConformer, tensors: Tensors) -> Tensors:
    head = {name: as_matrix(each) for name, each in tensors.items() if name.startswith("ctc_head.")}
    return encoder.prepared(tensors) | head
