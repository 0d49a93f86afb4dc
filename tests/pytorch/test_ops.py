"""Single layers and functions of PyTorch, against PyTorch on each row alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.torch_programs import Program, assert_agrees, examples

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")]

ACTIVATIONS = (
    "mish hardswish softplus elu selu celu logsigmoid softsign hardsigmoid tanhshrink softshrink relu6".split()
)
FUNCTIONS = "atan asin acos sinh cosh tan asinh atanh exp2 sinc nan_to_num frac".split()
torch.manual_seed(0)


def applied(layer):
    return Program(lambda self, x: self.layer(x), layer=layer)


def along_time(layer):
    return Program(lambda self, x: self.layer(x.transpose(1, 2)), layer=layer)


def assigned(x):
    y = x.clone()
    y[y > 1] = 0.5
    y[x[..., 0] < 0] = x[0, 0]
    y[..., [1, -2]] = x[..., :2]
    return y


SIGNALS = {
    "sort": Program(lambda x: x.sort(1).values + x.argsort(-1, descending=True)),
    "median": Program(lambda x: x.median(1).values),
    "scatter": Program(lambda x: torch.zeros_like(x).scatter(2, x.argmax(2, keepdim=True), 1.0)),
    "scatter_src": Program(lambda x: torch.zeros_like(x).scatter(2, x.topk(2).indices, x.topk(2).values)),
    "scatter_add": Program(lambda x: torch.zeros(1, 3, 6).scatter_add(1, (x > 0).long(), x)),
    "index_add": Program(lambda x: torch.zeros(1, 3, 6).index_add(1, torch.arange(x.shape[1]) % 3, x)),
    "one_hot": Program(lambda x: functional.one_hot(x.argmax(-1), 6).float()),
    "cumprod": Program(lambda x: x.sigmoid().cumprod(1)),
    "logsumexp": Program(lambda x: x.logsumexp(1)),
    "diff": Program(lambda x: x.diff(dim=1)),
    "cdist": Program(lambda x: torch.cdist(x, x).mean(-1)),
    "cos": Program(lambda x: functional.cosine_similarity(x, x.flip(1), dim=-1)),
    "diag": Program(lambda x: (x @ x.mT).diagonal(dim1=1, dim2=2)),
    "eye": Program(lambda x: (x @ x.mT + torch.eye(x.shape[1])).sum(-1)),
    "unfold": Program(lambda x: x.unfold(1, 3, 2).mean(-1)),
    "repeat_interleave": Program(lambda x: x.repeat_interleave(2, 1)),
    "stft": Program(lambda x: torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True).abs()),
    "fft": Program(lambda x: torch.fft.fft(x, dim=-1).real),
    "rfft": Program(lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=-1) * 2, dim=-1)),
    "complex_rope": Program(
        lambda x: torch.view_as_real(
            torch.view_as_complex(x.reshape(1, -1, 3, 2))
            * torch.polar(torch.ones(x.shape[1], 3), torch.arange(x.shape[1])[:, None] * torch.tensor([1.0, 0.5, 0.1]))
        ).flatten(2)
    ),
    "cond": Program(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))),
    "bucketize": Program(lambda x: torch.bucketize(x, torch.tensor([-1.0, 0, 1])).float()),
    "bitwise": Program(
        lambda x: x + (torch.arange(x.shape[1]) & 1)[:, None] + (torch.arange(x.shape[1]) >> 1)[:, None]
    ),
    "prelu": along_time(nn.PReLU(6)),
    "inorm": along_time(nn.InstanceNorm1d(6, affine=True)),
    "gnorm": along_time(nn.GroupNorm(2, 6)),
    "lrn": along_time(nn.LocalResponseNorm(3)),
    "rms": applied(nn.RMSNorm(6)),
    "bilinear": Program(lambda self, x: self.layer(x, x), layer=nn.Bilinear(6, 6, 3)),
    "rnn": Program(lambda self, x: self.layer(x)[0], layer=nn.RNN(6, 4, batch_first=True)),
    "gru": Program(lambda self, x: self.layer(x)[1][-1], layer=nn.GRU(6, 4, 2, batch_first=True, bidirectional=True)),
    "lstm_tfirst": Program(lambda self, x: self.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=nn.LSTM(6, 8)),
    "mha": Program(lambda self, x: self.layer(x, x, x)[0], layer=nn.MultiheadAttention(6, 2, batch_first=True)),
    "transformer": Program(
        lambda self, x: self.layer(
            x, x[:, 1:], tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.shape[1] - 1), tgt_is_causal=True
        ),
        layer=nn.Transformer(6, 2, 1, 1, 8, batch_first=True),
    ),
    "convT_g": along_time(nn.ConvTranspose1d(6, 6, 4, 2, 1, groups=3)),
    "convT_d": along_time(nn.ConvTranspose1d(6, 4, 3, 2, 1, dilation=2)),
    "same": along_time(nn.Conv1d(6, 4, 4, padding="same", dilation=2)),
    "reflect": along_time(nn.Conv1d(6, 4, 3, padding=1, padding_mode="reflect")),
    "circular": along_time(nn.Conv1d(6, 4, 3, padding=1, padding_mode="circular")),
    "wn": along_time(nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 3))),
    "sn": applied(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4))),
    "adaptive": along_time(nn.AdaptiveAvgPool1d(4)),
    "adaptivemax1": along_time(nn.AdaptiveMaxPool1d(1)),
    "adaptivemax": along_time(nn.AdaptiveMaxPool1d(3)),
    "lppool": along_time(nn.LPPool1d(2, 2)),
    "avgceil": along_time(nn.AvgPool1d(3, 2, 1, ceil_mode=True)),
    "linear_up": along_time(nn.Upsample(scale_factor=1.5, mode="linear")),
    "statpool": Program(lambda x: torch.cat([x.mean(1), x.std(1), x.amax(1), x.prod(1).tanh()], -1)),
    "boolidx": Program(lambda x: x[0][x[0, :, 0] > 0].sum(0)[None]),
    "item": Program(lambda x: x * x.max().item()),
    "stack": Program(lambda x: torch.stack(x.unbind(-1)[::-1], 1).chunk(2, 1)[1]),
    "outer": Program(lambda x: torch.outer(x[0, :, 0], x[0, 0])[None]),
    "cross": Program(lambda x: torch.cross(x[..., :3], x[..., 3:], dim=-1)),
    "ce": Program(lambda x: functional.cross_entropy(x[0], x[0].argmin(-1))[None] + functional.mse_loss(x, x * 2)),
    "count": Program(lambda x: x.relu().count_nonzero(1).float() + torch.isin(x.argmax(1), torch.tensor([1, 2]))),
    "nexact": along_time(nn.Upsample(scale_factor=2, mode="nearest-exact")),
    "assigned": Program(assigned),
    "activations": Program(lambda x: sum(getattr(functional, name)(x) for name in ACTIVATIONS)),
    "functions": Program(
        lambda x: sum(getattr(torch, name)(x.tanh() * 0.9) for name in FUNCTIONS) + (1 + x * x).acosh()
    ),
    "pairs": Program(
        lambda x: torch.atan2(x, x.flip(1)) + torch.hypot(x, x + 1) + torch.logaddexp(x, -x) + x.abs().log10()
    ),
}
IMAGES = {
    "bicubic": Program(lambda x: functional.interpolate(x, size=(7, 20), mode="bicubic")),
    "bilinear_aa": Program(lambda x: functional.interpolate(x, size=(5, 6), mode="bilinear", antialias=True)),
    "area": Program(lambda x: functional.interpolate(x, size=(5, 6), mode="area")),
    "pixshuf": Program(lambda x: functional.pixel_shuffle(x, 2)),
    "im2col": Program(lambda x: functional.unfold(x, 3, padding=1)),
    "grid": Program(lambda x: functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)),
    "conv3d": Program(
        lambda self, x: functional.max_pool3d(self.layer(x[:, None]), 2), layer=nn.Conv3d(1, 2, 3, padding=1)
    ),
    "chanshuf": applied(nn.ChannelShuffle(2)),
    "rot": Program(lambda x: x.rot90(1, (2, 3))),
    "meshgrid": Program(
        lambda x: (
            x + torch.stack(torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")).sum(0)
        )
    ),
    "tokens": Program(
        lambda self, x: self.layer(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape),
        layer=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ),
    "bicubic_aa": Program(lambda x: functional.interpolate(x, size=(5, 20), mode="bicubic", antialias=True)),
}
ROWS = [(13, 6), (9, 6), (20, 6)]


@pytest.mark.parametrize("name", SIGNALS)
def test_on_signals(name):
    assert_agrees(SIGNALS[name], examples(*ROWS))


@pytest.mark.parametrize("name", IMAGES)
def test_on_images(name):
    assert_agrees(IMAGES[name], examples((4, 12, 14), (4, 9, 17)), (2, 3))


@pytest.mark.covered_on("cpu", "xla")
def test_several_in_one_artifact(backend):
    names = ["sort", "scatter_src", "scatter_add", "stft", "cond", "convT_g", "boolidx", "rnn"]
    parts = nn.ModuleList(SIGNALS[name] for name in names)
    model = Program(lambda self, x: torch.stack([each(x).sin().mean() for each in self.parts])[None], parts=parts)
    assert_agrees(model, examples(*ROWS), backend=backend)
