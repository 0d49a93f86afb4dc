"""A model of transformers as a module of dimc's, and how its parameters get a checkpoint's tensors."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

import dimc.frontend as rf
from dimc.errors import DimcError, listing
from dimc.frontend.exports.declaration import Export
from dimc.models.config import Config
from dimc.models.heads import FOR_TEXTS
from dimc.models.pretrained import Pretrained, Tensors
from dimc.pytorch.program import ImportedProgram, as_numpy

Outputs = dict[str, torch.Tensor]
Functions = tuple[list[Export], dict[str, Any]]  # With their settings for `dimc.Pipeline`.
_HEADS = re.compile(r"For(\w+Classification|QuestionAnswering|CTC)")


@contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' own reports off the terminal, and turn its errors, which are of many kinds, into dimc's."""
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(?!dimc)")
            yield
    except DimcError:
        raise
    except Exception as error:
        raise DimcError(f"{type(error).__name__}: {str(error).strip()[:600]}") from error
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


class _CallWrapper(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, call: Callable[..., Outputs]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, inputs: Outputs) -> Outputs:
        return self.call(**inputs)


class ImportedNetwork(rf.Module):
    """Holds the parameters of what has been traced of a `module`, under their names in PyTorch.

    That module's own weights are not initialised. `head` is how the name of its class ends, if it has one.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        own = transformers.AutoConfig.for_model(**_without_kernels(config.options))
        kind = _class_of(own)
        with no_init_weights():
            self.module = kind._from_config(own, dtype=torch.float32).eval()
        if self.module.config.is_encoder_decoder or self.module.can_generate():
            raise DimcError(f"{kind.__name__} is no encoder")
        self.head = found[0] if (found := _HEADS.search(kind.__name__)) else ""

    def traced(
        self, call: Callable[..., Outputs], examples: Outputs, dynamic: Mapping[str, list[int]]
    ) -> Callable[..., dict[str, rf.Tensor]]:
        """Export `call` with PyTorch, and return it as a function of dimc's tensors.

        `dynamic` lists each input's ragged axes.
        """
        shapes = {name: dict.fromkeys(dynamic.get(name, []), torch.export.Dim.DYNAMIC) for name in examples}
        with torch.no_grad():
            exported = torch.export.export(_CallWrapper(self.module, call), (examples,), dynamic_shapes=[shapes])
        program = ImportedProgram(exported)
        for name, parameter in program.parameters.items():
            program.parameters[name] = vars(self).setdefault(name.removeprefix("model."), parameter)
        return lambda **inputs: program(**{f"inputs_{name}": each for name, each in inputs.items()})

    def outputs(self, **inputs: torch.Tensor) -> tuple[Any, Any]:
        """Call the module, and return its output and that of its base model, which the head reads."""
        found = []
        with self.module.base_model.register_forward_hook(lambda _module, _inputs, output: found.append(output)):
            return self.module(**inputs, return_dict=True), found[0]


def _without_kernels(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that choose an implementation.

    An option such as `attn_implementation` may name a repository, whose code transformers would fetch and run.
    """
    kept = {key: each for key, each in options.items() if "_implementation" not in key}
    return {key: _without_kernels(each) if isinstance(each, dict) else each for key, each in kept.items()}


def _class_of(config: Any) -> Any:
    """The class that the checkpoint names, without a head that only pretraining needs."""
    (name, *_) = config.architectures or [""]
    names = [name, name.replace(FOR_TEXTS, "ForImageClassification"), name.replace(FOR_TEXTS, "ForAudioClassification")]
    if not name or re.search("For(Masked|PreTraining)", name):
        return transformers.MODEL_MAPPING[type(config)]
    for kind in (getattr(transformers, each, None) for each in names):
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            if kind.config_class.model_type != config.model_type:  # type: ignore[attr-defined]
                raise DimcError(f"{name} is not of the model_type {config.model_type}")
            return kind
    raise DimcError(f"transformers {transformers.__version__} has no model {name}")


class ImportedPretrained(Pretrained):
    """An encoder that was imported from transformers. transformers reads the tensors, since it knows the names that
    they have had.
    """

    model: ImportedNetwork

    def weights(self, checkpoint: Tensors, *, has_new_head: bool = False) -> Tensors:
        """Let transformers load the checkpoint's tensors, and return each parameter's value."""
        module = self.model.module
        tensors = {name: torch.tensor(np.asarray(each, np.float32)) for name, each in checkpoint.items()}
        with quietly(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # For a new head.
            loaded, report = type(module).from_pretrained(
                None,
                config=module.config,
                state_dict=tensors,
                dtype=torch.float32,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        names = [name for name, _ in self.model.named_parameters()]
        needed = {
            name for name in names if not has_new_head or (name.startswith(self.prefix) and ".pooler." not in name)
        }
        problems = [f"it lacks {name}" for name in sorted(needed & {*report["missing_keys"]})]
        problems += [
            f"{name} has the shape {[*shape]}" for name, shape, _ in report["mismatched_keys"] if name in needed
        ]
        if problems:
            raise listing("the checkpoint does not fit its config.json:", problems)
        state = loaded.state_dict()
        return {name: as_numpy(state[name]) for name in names}
