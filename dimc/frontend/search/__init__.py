"""Searches that run inside the artifact: over a decoder's labels, over CTC's alignments, and over a transducer's."""

from dimc.frontend.search.ctc import ctc_prefix_beam_search
from dimc.frontend.search.label_synchronous import beam_search, gather_state, greedy, sample, shallow_fusion
from dimc.frontend.search.transducer import transducer_beam_search, transducer_greedy

__all__ = [
    "beam_search",
    "ctc_prefix_beam_search",
    "gather_state",
    "greedy",
    "sample",
    "shallow_fusion",
    "transducer_beam_search",
    "transducer_greedy",
]
