"""ResNet-50 as a user would write it, for images of any size."""

import numpy as np
import safetensors.numpy

import dimc
import dimc.frontend as rf

REPOSITORY = "microsoft/resnet-50"
STAGES = [(3, 256), (4, 512), (6, 1024), (3, 2048)]
batch = rf.Dim(name="batch")
height = rf.Dim(name="height")
width = rf.Dim(name="width")
colours = rf.Dim(3, name="colours")
classes = rf.Dim(1000, name="classes")

Axes = list[rf.Dim]


class Convolution(rf.Module):
    def __init__(self, source: rf.Dim, out: rf.Dim, size: int, stride: int = 1) -> None:
        self.convolution = rf.Conv2d(source, out, size, padding=size // 2, strides=stride, with_bias=False)
        self.normalization = rf.BatchNorm(out, eps=1e-5)

    def __call__(self, x: rf.Tensor, axes: Axes) -> tuple[rf.Tensor, Axes]:
        x, axes = self.convolution(x, in_spatial_dims=axes)
        return self.normalization(x), axes


class Bottleneck(rf.Module):
    def __init__(self, source: rf.Dim, out: rf.Dim, stride: int) -> None:
        narrow = rf.Dim(out.size // 4, name="narrow")
        self.shortcut = Convolution(source, out, 1, stride) if source != out else None
        self.layer = rf.ModuleList(
            [Convolution(source, narrow, 1), Convolution(narrow, narrow, 3, stride), Convolution(narrow, out, 1)]
        )

    def __call__(self, x: rf.Tensor, axes: Axes) -> tuple[rf.Tensor, Axes]:
        residual = self.shortcut(x, axes)[0] if self.shortcut else x
        for layer in self.layer:
            x, axes = layer(x, axes)
            x = rf.relu(x + residual if layer is self.layer[2] else x)
        return x, axes


class ResNet(rf.Module):
    def __init__(self) -> None:
        self.channels = rf.Dim(64, name="channels")
        self.embedder = Convolution(colours, self.channels, 7, 2)
        self.stages = rf.ModuleList()
        for depth, size in STAGES:
            out = rf.Dim(size, name="channels")
            first = Bottleneck(self.channels, out, 2 if len(self.stages) else 1)
            self.stages.append(rf.ModuleList([first, *(Bottleneck(out, out, 1) for _ in range(depth - 1))]))
            self.channels = out
        self.classifier = rf.Linear(self.channels, classes)

    def __call__(self, images: rf.Tensor) -> rf.Tensor:
        x, axes = self.embedder(images, [height, width])
        x, axes = rf.max_pool(rf.relu(x), pool_size=3, strides=2, padding=1, in_spatial_dims=axes)
        for stage in self.stages:
            for block in stage:
                x, axes = block(x, axes)
        return self.classifier(rf.reduce_mean(x, axis=axes))


model = ResNet()


@dimc.export({"images": dimc.Spec([batch, colours, height, width], "float32")}, model=model)
def classify(images: rf.Tensor) -> dict[str, rf.Tensor]:
    return {"logits": model(images)}


def load_weights(_: str | None) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download

    renamed = {
        "resnet.embedder.": "",
        "resnet.encoder.": "",
        "layers.": "",
        "classifier.1": "classifier",
        "convolution.weight": "convolution.filter",
        "normalization.weight": "normalization.gamma",
        "normalization.bias": "normalization.beta",
        "running_var": "running_variance",
    }
    weights = {}
    for name, array in safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        for old, new in renamed.items():
            name = name.replace(old, new)
        if not name.endswith("num_batches_tracked"):
            weights[name] = array.T if name == "classifier.weight" else array
    return weights
