"""Single operations of the library."""

import numpy as np

import dimc
import dimc.frontend as rf
from benchmarks.workloads.workload import Case, Scale, normal, random_weights

TOP = 50
batch = rf.Dim(name="batch")
time = rf.Dim(name="time", over=batch)


def _logits(scale: Scale) -> tuple[rf.Dim, dict[str, dimc.Spec], dict[str, np.ndarray]]:
    vocab = rf.Dim(scale.pick(128256, 5000), name="vocab")
    return vocab, {"x": dimc.Spec([batch, vocab], "float32")}, {"x": normal(scale.pick(64, 2), vocab.size)}


def cumsum(scale: Scale) -> Case:
    vocab, specs, arguments = _logits(scale)

    @dimc.export(specs)
    def running_sum(x: rf.Tensor) -> dict[str, rf.Tensor]:
        return {"sums": rf.cumsum(x, spatial_dim=vocab)}

    return Case(running_sum, arguments, "sums")


def top_k(scale: Scale) -> Case:
    vocab, specs, arguments = _logits(scale)

    @dimc.export(specs)
    def best(x: rf.Tensor) -> dict[str, rf.Tensor]:
        values, indices, _ = rf.top_k(x, axis=vocab, k=TOP)
        return {"values": values, "indices": indices}

    return Case(best, arguments, "values")


def ctc(scale: Scale) -> Case:
    """A row has a label for every five frames. The blank comes last."""
    classes = rf.Dim(1025, name="classes")
    labels = rf.Dim(name="labels", over=batch)
    specs = {
        "logits": dimc.Spec([batch, time, classes], "float32"),
        "targets": dimc.Spec([batch, labels], "int32", sparse_dim=classes),
    }

    @dimc.export(specs)
    def loss_and_gradient(logits: rf.Tensor, targets: rf.Tensor) -> dict[str, rf.Tensor]:
        logits.feature_dim = classes
        loss = rf.ctc_loss(
            logits=logits,
            targets=targets,
            input_spatial_dim=time,
            targets_spatial_dim=labels,
            blank_index=classes.size - 1,
        )
        return {"loss": loss, "gradient": rf.gradient(loss, logits)}

    rows = scale.pick(32, 2)
    frames = scale.steps or scale.pick(400, 20)
    targets = np.random.default_rng(0).integers(0, classes.size - 1, (rows, frames // 5), np.int32)
    arguments = {"logits": normal(rows, frames, classes.size), "time": [frames] * rows}
    return Case(loss_and_gradient, arguments | {"targets": targets, "labels": [frames // 5] * rows}, "gradient")


def lstm(scale: Scale) -> Case:
    features = rf.Dim(scale.pick(512, 32), name="features")
    hidden = rf.Dim(features.size, name="hidden")
    model = rf.LSTM(features, hidden)

    @dimc.export({"x": dimc.Spec([batch, time, features], "float32")}, model=model)
    def recur(x: rf.Tensor) -> dict[str, rf.Tensor]:
        return {"y": model(x, state=model.default_initial_state(batch_dims=[batch]), spatial_dim=time)[0]}

    x = normal(scale.pick(32, 2), scale.steps or scale.pick(500, 5), features.size)
    return Case(recur, {"x": x, "time": [x.shape[1]] * len(x)}, "y", random_weights(model))
