"""Searches that run inside the artifact: over a decoder's labels, over CTC's alignments, and over a transducer's."""

from dimc.frontend.search.beams import beam_search, shallow_fusion
from dimc.frontend.search.ctc import ctc_prefix_beam_search
from dimc.frontend.search.greedy_search import greedy, sample
from dimc.frontend.search.hypotheses import gather_state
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
