"""A speech recogniser in one artifact: from the waveform through log-mel and a Conformer to greedy CTC labels.

    dimc compile examples/conformer.py --weights=checkpoint.pt -o conformer.vmfb
    dimc run conformer.vmfb --input audio=audio.npy --input samples=lengths.npy -o out.npz

The parameters are named and laid out as in RETURNN. Without --weights they are random, and the labels mean nothing.
"""

import dimc
import dimc.frontend as rf
from dimc.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder

batch = rf.Dim(name="batch")
samples = rf.Dim(name="samples", over=batch)  # At 16 kHz.
steps = rf.Dim(name="steps", over=batch)  # Of 40 ms.
mel = rf.Dim(80, name="mel")
width = rf.Dim(256, name="width")
vocab = rf.Dim(1024, name="vocab")
classes = vocab + 1  # The blank comes last.


class Recogniser(rf.Module):
    def __init__(self) -> None:
        subsample = ConformerConvSubsample(
            mel, out_dims=[32, 64], filter_sizes=[(3, 3), (3, 3)], strides=[(2, 2), (2, 2)]
        )
        self.encoder = ConformerEncoder(mel, width, num_layers=12, num_heads=4, input_layer=subsample)
        self.logits = rf.Linear(width, classes)

    def __call__(self, audio: rf.Tensor) -> rf.Tensor:
        features, frames = rf.audio.log_mel_filterbank_from_raw(audio, in_spatial_dim=samples, out_dim=mel)
        encoded, subsampled = self.encoder(features, in_spatial_dim=frames)
        encoded, _ = rf.replace_dim(encoded, in_dim=subsampled, out_dim=steps)
        return rf.log_softmax(self.logits(encoded), axis=classes)


model = Recogniser()


@dimc.export({"audio": dimc.Spec([batch, samples], "float32")}, model=model)
def recognize(audio: rf.Tensor) -> dict[str, rf.Tensor]:
    log_probs = model(audio)
    labels, _ = rf.ctc_greedy_decode(log_probs, in_spatial_dim=steps, blank_index=vocab.size, target_dim=vocab)
    return {"log_probs": log_probs.copy_transpose([batch, steps, classes]), "labels": labels}
