#!rnn.py
"""An attention encoder-decoder, which scores given labels and searches with a language model."""

import returnn.frontend as rf
from recipe.speech import Encoder, after
from returnn.config import get_global_config
from returnn.frontend.decoder.transformer import TransformerDecoder
from returnn.tensor import Dim, batch_dim, single_step_dim

backend = "torch"
behavior_version = 14
task = "forward"
beam_size = 3
lm_scale = 0.3

extern_data = {
    "data": {"shape": (None, 6), "dim": 6},
    "classes": {"shape": (None,), "dim": 5, "sparse": True},
}
EOS = 0


class Model(rf.Module):
    def __init__(self, in_dim, target_dim):
        super().__init__()
        self.target_dim = target_dim
        self.encoder = Encoder(in_dim)
        sizes = {"num_layers": 1, "num_heads": 2, "ff_dim": Dim(12, name="dec-ff")}
        self.decoder = TransformerDecoder(self.encoder.out_dim, target_dim, Dim(8, name="dec"), **sizes)
        self.lm = TransformerDecoder(None, target_dim, Dim(4, name="lm"), **sizes)


def get_model(**_):
    return Model(Dim(6, name="audio"), Dim(5, name="vocab"))


def forward_step(*, model, extern_data, **_):
    config = get_global_config()
    data = extern_data["data"]
    audio, _ = rf.replace_dim(data, in_dim=data.feature_dim, out_dim=model.encoder.conformer.in_dim)
    encoded, frames = model.encoder(audio, in_spatial_dim=data.dims[1])
    encoder = model.decoder.transform_encoder(encoded, axis=frames)

    targets = rf.set_sparse_dim(extern_data["classes"], model.target_dim)
    inputs, positions = after(EOS, targets, targets.dims[1])
    state = model.decoder.default_initial_state(batch_dims=[batch_dim])
    logits, _ = model.decoder(inputs, spatial_dim=positions, state=state, encoder=encoder)
    rf.log_softmax(logits, axis=model.target_dim).mark_as_output("log_probs")

    if beam_size := config.int("beam_size", 0):
        hyps, scores, hyp_dim = rf.search.shallow_fusion(
            lambda label, state: model.decoder(label, spatial_dim=single_step_dim, state=state, encoder=encoder),
            first=rf.constant(EOS, dims=[batch_dim], sparse_dim=model.target_dim),
            state=state,
            lm_step=lambda label, state: model.lm(label, spatial_dim=single_step_dim, state=state),
            lm_state=model.lm.default_initial_state(batch_dims=[batch_dim]),
            lm_scale=config.float("lm_scale", 0.0),
            end=EOS,
            max_steps=frames.get_size_tensor(),
            beam=Dim(beam_size, name="beam"),
            length_exponent=1.0,
        )
        hyps.mark_as_output("hyps", shape=[*scores.dims, hyp_dim])
        scores.mark_as_output("scores")
