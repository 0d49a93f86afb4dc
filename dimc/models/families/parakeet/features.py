"""Parakeet's log-mel features."""

import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.keys import Keys
from dimc.models.mel import mel_energies
from dimc.models.preprocessing import feature_extractor

FEATURE_KEYS = Keys(
    honoured="sampling_rate hop_length n_fft win_length feature_size preemphasis",
    # Each row is computed as if alone, without padding. transformers computes the filters anew.
    harmless="padding_side padding_value return_attention_mask mel_filters _* processor_class",
    refused={"auto_map": [{}], "feature_extractor_type": ["ParakeetFeatureExtractor"]},
)


class NormalizedLogMel:
    """Parakeet's log-mel features.

    Each band has the mean 0 and the deviation 1 over its row. A row has a frame for each whole hop.
    """

    def __init__(self, config: Config, mels: rf.Dim) -> None:
        own = FEATURE_KEYS.checked(feature_extractor(config))
        own.require("feature_size", mels.size)
        self.mels = mels
        self.sampling_rate = own.count("sampling_rate", 16000)
        self.step = own.count("hop_length", 160)
        self.fft_length = own.count("n_fft", 512)
        self.length = own.count("win_length", 400)
        if self.fft_length % 2 or self.fft_length < self.length:
            raise own.error("n_fft", "expected an even number that is at least win_length")
        self.preemphasis = own.get("preemphasis", 0.0 if "preemphasis" in own.options else 0.97)

    def __call__(self, audio: rf.Tensor, samples: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        audio -= self.preemphasis * rf.shift_right(audio, axis=samples, pad_value=0.0)
        # A symmetric Hann window is a periodic one that is one sample shorter, and then a zero.
        length = self.length - 1
        before = (self.length + 1) // 2
        audio, (padded,) = rf.pad(audio, axes=[samples], padding=[(before, length)])
        spectrum, frames, bins = rf.stft(
            audio,
            in_spatial_dim=padded,
            frame_step=self.step,
            frame_length=length,
            fft_length=self.fft_length,
            window_enforce_even=False,
        )
        energies = mel_energies(spectrum, bins, self.mels, self.sampling_rate, self.sampling_rate / 2)
        count = samples.get_size_tensor() // self.step
        levels, time = rf.slice(rf.log(energies + 2.0**-24), axis=frames, size=rf.Dim(count, name="frames"))
        centered = levels - rf.reduce_mean(levels, axis=time)
        variance = rf.reduce_sum(centered * centered, axis=time) / rf.cast(rf.maximum(count - 1, 1), "float32")
        return centered / (rf.sqrt(variance) + 1e-5), time
