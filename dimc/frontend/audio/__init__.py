"""Features of audio, and their augmentation."""

from dimc.frontend.audio.augmentation import mask, random_mask, specaugment
from dimc.frontend.audio.mel import log_mel_filterbank_from_raw, mel_filterbank

__all__ = ["log_mel_filterbank_from_raw", "mask", "mel_filterbank", "random_mask", "specaugment"]
