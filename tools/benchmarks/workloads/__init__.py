"""Programs other than transformers' layers, with random weights: speech models, searches, loops and training.

`tools/bench.py simulated` estimates their kernels, and `tools/bench_gpu.py` times them. Only `peers` needs PyTorch.
"""

from benchmarks.workloads import networks, operations, searches
from benchmarks.workloads.workload import Workload

# A limit is what PyTorch eager's kernels were measured to take on an H100, and 0.1 ms more. Where PyTorch pads, it is
# half of that time. The searches have no peer, so theirs are goals.
WORKLOADS = {
    "conformer": Workload("Conformer, 32 clips of 2 to 15 s", networks.conformer, 12.3),
    "adamw": Workload("An AdamW step of MiniLM, 64 ragged rows", networks.adamw, 18.2),
    "ctc": Workload("CTC loss and gradient, 32x400x1025", operations.ctc, 1.7),
    "cumsum": Workload("A running sum, 64x128256", operations.cumsum, 0.31),
    "top-k": Workload("The top 50 of 64x128256", operations.top_k, 0.24),
    "lstm": Workload("LSTM, 32x500x512", operations.lstm, 10.8),
    "resnet": Workload("ResNet-50, 32x224x224", networks.resnet, 2.6, "float16"),
    "t5": Workload("t5-small, 32 rows, beam 4, 32 steps", searches.t5, 20, "bfloat16"),
    "whisper": Workload("whisper-small, 16 clips, 447 steps", searches.whisper, 550, "float16"),
}
