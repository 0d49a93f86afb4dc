"""The forms in which PyTorch can run a model: with each kernel for attention, and under torch.compile."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.peer.decoder import Decoder
from benchmarks.gpu.peer.encoder import Encoder
from benchmarks.gpu.peer.graphs import Replay, Wrapper, as_it_is
from benchmarks.gpu.processes import noting
from benchmarks.gpu.settings import Job
from benchmarks.gpu.work import Call, Work, within
from benchmarks.timing import median_milliseconds
from dimc import DimcError

# These need a GPU and 16 bits. Elsewhere PyTorch chooses.
_BACKENDS = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


@dataclass(frozen=True)
class Form:
    call: Call
    error: float


class Peer:
    """`reference` gives the model's answers in float32."""

    def __init__(self, job: Job, tolerance: float, may_use_gpu: bool) -> None:
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("highest")
        self._job = job
        self._mode = job.settings.peer
        self._tolerance = tolerance
        self._is_on_gpu = may_use_gpu and torch.cuda.is_available()
        exact = self._load("float32")
        self.reference = exact.answers
        self._model = exact if job.precision == "float32" else self._load(job.precision)
        self._backends = _BACKENDS if self._is_on_gpu and job.precision != "float32" else {"eager": None}

    def __str__(self) -> str:
        return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if self._is_on_gpu else 'the CPU'}"

    def forms(self, work: Work, failures: list[str]) -> dict[str, Form]:
        """Those that run and are right. The compiled one has the attention that was faster without compiling."""
        forms = {}
        for name, backend in self._backends.items():
            with noting(failures, f"{self._job}, {work.name}, the peer ({name})"):
                try:
                    forms[name] = self._form(work, backend, as_it_is)
                except RuntimeError as error:  # Neither kernel takes every shape on every GPU.
                    print(f"The peer does without {name} for {work.name}: {' '.join(str(error).split())[:200]}")
        if not forms:
            raise DimcError("the peer has no form to compare with")
        if self._mode == "eager":
            return forms
        times = median_milliseconds([each.call for each in forms.values()], 1) if len(forms) > 1 else [0]
        _, best = min(zip(times, forms, strict=True))
        torch.compiler.reset()  # Each shape gets code of its own.
        name = self._mode if best == "eager" else f"{self._mode}, {best}"
        with noting(failures, f"{self._job}, {work.name}, the peer ({name})"):
            forms[name] = self._form(work, self._backends[best], self._compiled)
        return forms

    def _load(self, precision: str) -> Encoder | Decoder:
        job = self._job
        device = "cuda" if self._is_on_gpu else "cpu"
        kind = Encoder if job.checkpoint.is_encoder else Decoder
        with safetensors.safe_open(job.source / "model.safetensors", "pt") as file:
            return kind(job.checkpoint, lambda name: file.get_tensor(name).to(device).to(getattr(torch, precision)))

    def _form(self, work: Work, backend: SDPBackend | None, wrap: Wrapper) -> Form:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            replay = Replay(self._model.launches(*work.peer_arguments, wrap))
        replay()
        return Form(replay, within(self._tolerance, work.error_of(replay.values.float().cpu().numpy()), "it"))

    def _compiled(self, function: Callable[..., Any], **options: object) -> Callable[..., Any]:
        if self._mode == "traced":
            return torch.compile(function, dynamic=False, fullgraph=True, backend="eager")
        return torch.compile(function, dynamic=False, options=options)
