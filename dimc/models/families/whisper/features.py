"""Whisper's log-mel features."""

import numpy as np

import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.keys import Keys
from dimc.models.mel import mel_energies
from dimc.models.preprocessing import feature_extractor

_HIGHEST_HERTZ = 8000
FEATURE_KEYS = Keys(
    honoured="sampling_rate hop_length n_fft feature_size chunk_length",
    # transformers computes the first three anew, and takes the next two only from a caller.
    harmless="n_samples nb_max_frames mel_filters return_attention_mask do_normalize _* processor_class",
    refused={
        "auto_map": [{}],
        "dither": [0],
        "feature_extractor_type": ["WhisperFeatureExtractor"],
        "padding_side": ["right"],
        "padding_value": [0],
    },
)


class LogMel:
    """Whisper's log-mel features. Whisper always hears a whole window, in which silence follows a shorter row."""

    def __init__(self, config: Config, frames: int) -> None:
        own = FEATURE_KEYS.checked(feature_extractor(config))
        self.sampling_rate = own.count("sampling_rate", 16000)
        self.step = own.count("hop_length", 160)
        self.length = own.count("n_fft", 400)
        self.window = rf.Dim(frames * self.step, name="window")
        self.mels = config.dim("num_mel_bins", "mels", 80)
        own.require("feature_size", self.mels.size)
        own.require("chunk_length", self.window.size / self.sampling_rate)
        # The frame that would be centred on the window's end is left out.
        self.margins = (self.length // 2, self.length - self.length // 2 - 1)

    def __call__(self, audio: rf.Tensor, samples: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        audio, _ = rf.slice(audio, axis=samples, size=self.window)
        audio, (padded,) = rf.pad(audio, axes=[self.window], padding=[self.margins], mode="reflect")
        levels, time = self.levels(audio, padded)
        return rf.maximum(levels, rf.reduce_max(levels, axis=[time, self.mels]) - 8) / 4 + 1, time

    def levels(self, audio: rf.Tensor, padded: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        """The decimal logarithms of the mel energies of a window with its margins."""
        spectrum, time, bins = rf.stft(audio, in_spatial_dim=padded, frame_step=self.step, frame_length=self.length)
        energies = mel_energies(spectrum, bins, self.mels, self.sampling_rate, _HIGHEST_HERTZ)
        return rf.log(rf.maximum(energies, 1e-10)) / np.log(10), time
