"""What the configs share, as a module of a research group's recipes would."""

import returnn.frontend as rf
from returnn.config import get_global_config
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder
from returnn.tensor import Dim, Tensor


class Encoder(rf.Module):
    def __init__(self, in_dim: Dim):
        super().__init__()
        self.out_dim = Dim(get_global_config().int("enc_model_dim", 8), name="enc")
        subsample = ConformerConvSubsample(
            in_dim,
            out_dims=[Dim(2, name="conv1"), Dim(3, name="conv2")],
            filter_sizes=[(3, 3), (3, 3)],
            pool_sizes=[(1, 2)],
            strides=[(1, 1), (2, 1)],
        )
        self.conformer = ConformerEncoder(
            in_dim,
            self.out_dim,
            ff_dim=Dim(12, name="enc-ff"),
            input_layer=subsample,
            num_layers=1,
            num_heads=2,
            conv_kernel_size=3,
        )

    def __call__(self, source: Tensor, *, in_spatial_dim: Dim) -> tuple[Tensor, Dim]:
        return self.conformer(source, in_spatial_dim=in_spatial_dim)


def after(first: int, labels: Tensor, axis: Dim) -> tuple[Tensor, Dim]:
    longer, (longer_dim,) = rf.pad(labels, axes=[axis], padding=[(1, 0)], value=first)
    return longer, longer_dim
