"""Programs of torch.export, against PyTorch on each row alone."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import dimc
from dimc.driver.compiler import trace_build
from dimc.passes import PassContext, run_passes
from dimc.targets import find_target
from tests.support.torch_programs import Program, assert_agrees, examples, exported

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")]


def tagger():
    def tag(self, x):
        x, _ = self.lstm(self.conv(x.transpose(1, 2)).relu().transpose(1, 2))
        return self.out(self.encoder(x)).log_softmax(-1)

    torch.manual_seed(0)
    return Program(
        tag,
        conv=nn.Conv1d(4, 6, 3, stride=2, padding=1),
        lstm=nn.LSTM(6, 8, bidirectional=True, batch_first=True),
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 1),
        out=nn.Linear(16, 5),
    )


@pytest.mark.covered_on("cpu", "xla")
def test_a_convolution_an_lstm_and_attention(backend):
    assert_agrees(tagger(), examples((19, 4), (3, 4), (8, 4)), backend=backend)


@pytest.mark.covered_on("vulkan")
def test_a_unet_on_images_of_different_sizes(backend):
    def segment(self, x):
        skip = functional.silu(self.norm(self.down(x)))
        low = self.middle(functional.max_pool2d(skip, 2))
        high = functional.interpolate(self.up(low), size=skip.shape[2:], mode="bilinear")
        return self.out(torch.cat([skip, high], 1))

    torch.manual_seed(0)
    middle = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    layers = {"down": nn.Conv2d(3, 4, 3, padding=1), "norm": nn.GroupNorm(2, 4), "middle": middle}
    model = Program(segment, **layers, up=nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), out=nn.Conv2d(8, 1, 1))
    assert_agrees(model, examples((3, 12, 10), (3, 7, 15), (3, 8, 8)), (2, 3), backend)


def written(x):
    y = x.clone()
    y[:, 1::2, :3] = x[:, :1, 3:]
    y[:, -1] += 1
    return y


# Each takes [1, time, 6] to [1, any time, 6].
STEPS = {
    "length": lambda x: x / x.shape[1] ** 0.5 + torch.arange(x.shape[1])[:, None],
    "centre": lambda x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, unbiased=False) + 1).sqrt(),
    "outer": lambda x: (x @ x.transpose(1, 2)).tril().softmax(-1) @ x,
    "einsum": lambda x: torch.einsum("bti,btj->bji", x, x.tanh())[:, :1] * x,
    "causal": lambda x: functional.scaled_dot_product_attention(x, x.cos(), x, is_causal=True),
    "double": lambda x: torch.cat([x, x.flip(1)], 1),
    "stack": lambda x: torch.stack([x, -x], 2).flatten(1, 2),
    "halves": lambda x: x.reshape(1, -1, 3).cumsum(1).reshape(x.shape),
    "swap": lambda x: x.unflatten(2, (2, 3)).transpose(2, 3).flatten(2),
    "stride": lambda x: x[:, ::2] + x[:, -1:],
    "tail": lambda x: x[:, 1:] - x[:, :-1],
    "pad": lambda x: functional.pad(x, (0, 0, 2, 1), value=0.5),
    "mirror": lambda x: functional.pad(x.transpose(1, 2), (1, 2), "reflect").transpose(1, 2),
    "pool": lambda x: functional.avg_pool1d(x.transpose(1, 2), 3, 1, 1).transpose(1, 2),
    "adaptive": lambda x: x + functional.adaptive_avg_pool1d(x.transpose(1, 2), 3)[..., 1][:, None],
    "nearest": lambda x: functional.interpolate(x.transpose(1, 2), scale_factor=2).transpose(1, 2),
    "best": lambda x: x.gather(1, x.argmax(1, keepdim=True)) - x.min(2, keepdim=True).values + x,
    "index": lambda x: x[:, torch.arange(x.shape[1]) // 2][..., [0, -1, 2, 2, 1, 3]],
    "masked": lambda x: x.masked_fill(x > 0.5, -1).clamp(min=-0.7) % 0.8,
    "gate": lambda x: functional.glu(x).repeat(1, 1, 2),
    "roll": lambda x: x.roll(2, 2) + functional.normalize(x, dim=1),
    "written": written,
    "ceiling": lambda x: functional.max_pool2d(x[None], (3, 1), (2, 1), (1, 0), ceil_mode=True)[0],
    "least": lambda x: x + x.topk(2, 1, largest=False).values.sum(1) + x.topk(3).indices[..., 2:],
    "truncated": lambda x: x + torch.logical_and(x, x.relu()) + torch.div(x, 0.3, rounding_mode="trunc"),
    "grouped": lambda x: functional.scaled_dot_product_attention(
        x.transpose(1, 2)[..., None], *[x[..., :2].transpose(1, 2)[..., None]] * 2, enable_gqa=True
    )[..., 0].transpose(1, 2),
}
JUMPING = (
    "masked",
    "least",
    "truncated",
)  # A last bit, or a tie that an earlier step has made, would change their results.
ROWS = [(13, 6), (9, 6), (20, 6)]


@pytest.mark.parametrize("name", STEPS)
def test_an_op(name):
    assert_agrees(Program(STEPS[name]), examples(*ROWS))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_chain_of_ops(seed):
    names = np.random.default_rng(seed).choice([name for name in STEPS if name not in JUMPING], 3)

    def chain(x):
        for name in names:
            x = STEPS[name](x).tanh()
        return x

    assert_agrees(Program(chain), examples(*ROWS))


def test_a_gru_and_its_last_state():
    torch.manual_seed(0)
    model = Program(lambda self, x: self.gru(x)[1].transpose(0, 1), gru=nn.GRU(6, 6, 2, batch_first=True))
    assert_agrees(model, examples(*ROWS))


def test_all_unknown_ops_are_listed_with_their_lines():
    class Odd(nn.Module):
        def forward(self, x):
            y = x.cummax(1).values
            return y.lgamma()

    line = Odd.forward.__code__.co_firstlineno
    with pytest.raises(
        dimc.DimcError, match=rf"cummax.*test_import.py:{line + 1}\n.*lgamma.*test_import.py:{line + 2}"
    ):
        dimc.interpret(exported(Odd(), *examples((5, 6))))


def test_a_row_that_would_take_another_branch_is_refused():
    model = dimc.interpret(exported(Program(lambda x: x + 1 if x.shape[1] % 3 == 1 else x), *examples((7, 2))))
    assert model.forward(x=[np.zeros((4, 2))])["output"].sum() == 8
    with pytest.raises(dimc.DimcError, match="was exported for"):
        model.forward(x=[np.zeros((4, 2)), np.zeros((5, 2))])


def test_an_index_out_of_range_is_refused():
    model = dimc.interpret(
        exported(Program(lambda self, x: self.words(x), words=nn.Embedding(5, 2)), torch.ones(1, 4).long())
    )
    with pytest.raises(dimc.DimcError, match=r"x.* 5"):
        model.forward(x=[[1, 5]])
    program = Program(
        lambda self, x: self.words(x + 1) + self.words(torch.arange(x.shape[1])), words=nn.Embedding(5, 2)
    )
    model = dimc.interpret(exported(program, torch.ones(1, 4).long()))
    for row in ([1, 4], [0] * 6):
        with pytest.raises(dimc.DimcError, match="out of range"):
            model.forward(x=[row])


@pytest.mark.covered_on("cpu", "cuda")
def test_projections_of_one_input_are_merged(backend):
    def attend(self, x):
        heads = (each(x).unflatten(2, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    module = Program(attend, q=nn.Linear(32, 32), k=nn.Linear(32, 32), v=nn.Linear(32, 64))
    assert_agrees(module, examples((13, 32), (70, 32)), backend=backend)
    target = find_target("cpu", None)
    build = trace_build(exported(module, torch.ones(1, 4, 32)), target, None, print)
    assert run_passes(build.program, ["fuse"], PassContext(target.kernels)).text().count("dim.fused_linear") == 1


def test_an_export_for_several_examples_is_refused():
    with pytest.raises(dimc.DimcError, match="one example"):
        dimc.interpret(exported(Program(torch.relu), torch.ones(2, 4)))


def test_the_names_of_outputs_and_weights():
    model = Program(lambda self, x: {"scores": self.out(x), "pair": (x.sum(), x.shape[1])}, out=nn.Linear(2, 1, False))
    ours = dimc.interpret(exported(model, torch.ones(1, 4, 2)), weights={"out.weight": np.float32([[1, 10]])})
    result = ours.forward(x=[[[1, 2]], [[3, 4], [5, 6]]])
    assert [each.tolist() for each in result.rows("scores")] == [[[21]], [[43], [65]]]
    assert (result["pair_0"].tolist(), result["pair_1"].tolist()) == ([3, 18], [1, 2])


def test_the_command_line_checks_a_file_against_pytorch(tmp_path):
    torch.export.save(exported(tagger(), *examples((19, 4))), path := tmp_path / "tagger.pt2")
    command = [sys.executable, "-m", "dimc", "check", path]
    assert "rows agree with PyTorch" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    path.write_bytes(b"not an archive")
    with pytest.raises(dimc.DimcError, match=r"as a file of torch\.export\.save"):
        dimc.compile(path)
