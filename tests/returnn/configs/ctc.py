#!rnn.py
"""A Conformer with CTC, for training and for recognition."""

from pathlib import Path

import returnn.frontend as rf
from recipe.speech import Encoder
from returnn.datasets.util.vocabulary import Vocabulary
from returnn.forward_iface import ForwardCallbackIface
from returnn.tensor import Dim, TensorDict, batch_dim
from returnn.torch.data.extern_data import raw_dict_to_extern_data

backend = "torch"
behavior_version = 21
task = "train"
batch_size = 10_000
enc_model_dim = 8
beam_size = 3
optimizer = {"class": "adamw", "epsilon": 1e-8, "weight_decay": 1e-2}
learning_rate = 0.02
gradient_clip_global_norm = 5.0

time_dim = Dim(description="time", dimension=None, kind=Dim.Types.Spatial)
audio_dim = Dim(description="audio", dimension=6, kind=Dim.Types.Feature)
out_spatial_dim = Dim(description="out-spatial", dimension=None, kind=Dim.Types.Spatial)
vocab = {"vocab_file": Path(__file__).parent / "labels.txt", "unknown_label": None}
classes_dim = Dim(description="vocab", dimension=Vocabulary.create_vocab(**vocab).num_labels)

extern_data = {
    "data": {"dim_tags": [batch_dim, time_dim, audio_dim]},
    "classes": {
        "dim_tags": [batch_dim, out_spatial_dim],
        "sparse_dim": classes_dim,
        "vocab": vocab,
        "available_for_inference": False,
    },
}
beam_dim = Dim(beam_size, name="beam")
model_outputs = {
    "log_probs": {"dims": [batch_dim, Dim(None, name="frames"), classes_dim], "dtype": "float32"},
    "hyps": {"dims": [batch_dim, beam_dim, Dim(None, name="hyp-spatial")], "sparse_dim": classes_dim},
    "scores": {"dims": [batch_dim, beam_dim], "dtype": "float32"},
}


class Model(rf.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder(audio_dim)
        self.logits = rf.Linear(self.encoder.out_dim, classes_dim)
        self.blank_idx = classes_dim.vocab.label_to_id("<blank>")

    def __call__(self, source, *, in_spatial_dim):
        encoded, frames = self.encoder(source, in_spatial_dim=in_spatial_dim)
        return rf.log_softmax(self.logits(encoded), axis=classes_dim), frames


def get_model(*, epoch, step, **_):
    return Model()


def train_step(*, model, extern_data: TensorDict, **_):
    log_probs, frames = model(extern_data["data"], in_spatial_dim=time_dim)
    loss = rf.ctc_loss(
        logits=log_probs,
        logits_normalized=True,
        targets=extern_data["classes"],
        input_spatial_dim=frames,
        targets_spatial_dim=out_spatial_dim,
        blank_index=model.blank_idx,
    )
    loss.mark_as_loss("ctc", custom_inv_norm_factor=out_spatial_dim.get_size_tensor(), use_normalized_loss=True)


def forward_step(*, model, extern_data: TensorDict, **_):
    data = extern_data["data"]
    log_probs, frames = model(data, in_spatial_dim=data.get_time_dim_tag())
    expected = rf.get_run_ctx().expected_outputs["log_probs"]
    expected.dims[1].declare_same_as(frames)
    log_probs.mark_as_output("log_probs", shape=expected.dims)
    if "hyps" in model_outputs:
        hyps, scores, _ = rf.search.ctc_prefix_beam_search(
            log_probs, in_spatial_dim=frames, vocab_dim=classes_dim, blank_index=model.blank_idx, beam=beam_dim
        )
        hyps.mark_as_output("hyps")
        scores.mark_as_output("scores")


class Callback(ForwardCallbackIface):
    def process_seq(self, *, seq_tag, outputs):
        raw_dict_to_extern_data(outputs)


forward_callback = Callback()
