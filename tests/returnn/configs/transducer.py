#!rnn.py
"""A transducer with an LSTM as its prediction network, which gives its lattice and searches."""

import returnn.frontend as rf
from recipe.speech import Encoder, after
from returnn.tensor import Dim, batch_dim, single_step_dim

backend = "torch"
behavior_version = 24
task = "forward"
beam_size = 3

time_dim = Dim(None)
label_dim = Dim(None)
audio_dim = Dim(6, name="audio")
classes_dim = Dim(5, name="classes")
extern_data = {
    "data": {"dims": [batch_dim, time_dim, audio_dim], "dtype": "float32"},
    "classes": {"dims": [batch_dim, label_dim], "sparse_dim": classes_dim, "dtype": "int32"},
}
BLANK = 4


class Model(rf.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder(audio_dim)
        self.embedding = rf.Embedding(classes_dim, Dim(4, name="embedding"))
        self.lstm = rf.LSTM(self.embedding.out_dim, self.encoder.out_dim)
        self.logits = rf.Linear(self.encoder.out_dim, classes_dim)

    def predict(self, labels, state, spatial_dim=single_step_dim):
        return self.lstm(self.embedding(labels), state=state, spatial_dim=spatial_dim)

    def join(self, frames, predictions):
        return self.logits(rf.tanh(frames + predictions))


def get_model(**_):
    return Model()


def forward_step(*, model, extern_data, **_):
    encoded, frames = model.encoder(extern_data["data"], in_spatial_dim=time_dim)
    state = model.lstm.default_initial_state(batch_dims=[batch_dim])
    inputs, positions = after(BLANK, extern_data["classes"], label_dim)
    predictions, _ = model.predict(inputs, state, positions)
    lattice = rf.log_softmax(model.join(encoded, predictions), axis=classes_dim)
    lattice.mark_as_output("log_probs", shape=[batch_dim, frames, positions, classes_dim])

    if beam_size:
        hyps, scores, hyp_dim = rf.search.transducer_beam_search(
            encoded,
            in_spatial_dim=frames,
            predict=model.predict,
            join=model.join,
            first=rf.constant(BLANK, dims=[batch_dim], sparse_dim=classes_dim),
            state=state,
            vocab_dim=classes_dim,
            blank_index=BLANK,
            beam=Dim(beam_size, name="beam"),
        )
        hyps.mark_as_output("hyps", shape=[*scores.dims, hyp_dim])
        scores.mark_as_output("scores")
