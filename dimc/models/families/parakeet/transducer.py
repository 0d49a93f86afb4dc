"""Parakeet's transducer, which may also predict how many frames each token lasts."""

import numpy as np

import dimc.frontend as rf
from dimc.frontend.control.scan import frozen_unless
from dimc.frontend.core.arithmetic import broadcasting
from dimc.models.config import Config
from dimc.models.families.parakeet.encoder import FastConformer
from dimc.models.generation import generation_config
from dimc.models.keys import Keys
from dimc.models.layers import activation
from dimc.models.pretrained import Tensors

TRANSDUCER_NAMES = {
    "words": "decoder.embedding",
    "lstm": "decoder.lstm",
    "decoder_projector": "decoder.decoder_projector",
    "label_head": "joint.labels",
    "duration_head": "joint.durations",
}


class Transducer(rf.Module):
    """A transducer (RNN-T). With `durations` it is a token-and-duration transducer (TDT), after Xu et al. (2023)."""

    def __init__(self, config: Config, encoder: FastConformer, durations: list[int]) -> None:
        vocab = config.dim("vocab_size", "vocab", 8193)
        joint = config.dim("decoder_hidden_size", "joint", 640)
        generation = generation_config(config, Keys(honoured="suppress_tokens"))
        if any(each < vocab.size for each in generation.tokens("suppress_tokens")):
            raise generation.error("suppress_tokens", "dimc supports only the numbers that stand for durations")
        self.blank = config.get("blank_token_id", 8192)
        if self.blank not in range(vocab.size):
            raise config.error("blank_token_id", "expected one of the model's tokens")
        self.start = generation.get("decoder_start_token_id", self.blank)
        self.end = generation.tokens("eos_token_id")
        self.most_symbols = config.count("max_symbols_per_step", 10)
        self.durations = durations
        self.act = activation(config, "hidden_act", "relu")
        self.encoder = encoder
        self.encoder_projector = rf.Linear(encoder.dims.width, joint)
        self.words = rf.Embedding(vocab, joint)
        self.lstm = rf.ModuleList(rf.LSTM(joint, joint) for _ in range(config.count("num_decoder_layers", 2)))
        self.decoder_projector = rf.Linear(joint, joint)
        self.label_head = rf.Linear(joint, vocab)
        self.duration_head = rf.Linear(joint, rf.Dim(len(durations), name="durations")) if durations else None

    def predict(self, token: rf.Tensor, states: list[rf.State]) -> tuple[rf.Tensor, list[rf.State]]:
        x = self.words(token)
        following: list[rf.State] = []
        for layer, state in zip(self.lstm, states, strict=True):
            x, own = layer(x, state=state, spatial_dim=rf.single_step_dim)
            following.append(own)
        return self.decoder_projector(x), following

    @broadcasting()
    def greedy(self, encoded: rf.Tensor, time: rf.Dim) -> dict[str, rf.Tensor]:
        """Take the likeliest class in each step. Returns the `tokens`, and each one's first frame and duration.

        A blank moves on by at least a frame, and so does the last of `most_symbols` tokens at one frame.
        """
        rows = encoded.remaining_dims([time, self.encoder_projector.in_dim])
        vocab = self.words.in_dim
        frames = self.encoder_projector(encoded)
        length = time.get_size_tensor()

        def step(_: None, now: rf.State) -> tuple[tuple[rf.Tensor, ...], rf.State]:
            prediction, states = self.predict(now.predictor.token, now.predictor.states)
            joint = self.act(rf.gather(frames, indices=now.frame, axis=time, clip_to_valid=True) + prediction)
            token = rf.reduce_argmax(self.label_head(joint), axis=vocab)
            duration = self._duration(joint)
            must_move = (token == self.blank) | (now.symbols + 1 >= self.most_symbols)
            advance = rf.maximum(duration, rf.cast(must_move, "int32"))
            frame = now.frame + advance
            for end in self.end:
                frame = rf.where(token == end, length, frame)
            predictor = frozen_unless(token != self.blank, now.predictor, rf.State(token=token, states=states))
            following = rf.State(frame=frame, symbols=rf.where(advance > 0, 0, now.symbols + 1), predictor=predictor)
            return (token, now.frame, duration if self.durations else rf.ones_like(duration)), following

        zero = rf.zeros(rows, dtype="int32")
        first = rf.full(dims=rows, fill_value=self.start, sparse_dim=vocab)
        states = [layer.default_initial_state(batch_dims=rows) for layer in self.lstm]
        alignment, _, steps = rf.scan(
            cond=lambda _, now: now.frame < length,
            cond_dims=rows,
            initial=rf.State(frame=zero, symbols=zero, predictor=rf.State(token=first, states=states)),
            ys=(first, zero, zero),
            body=step,
        )
        is_token = alignment[0] != self.blank
        text = rf.Dim(rf.reduce_sum(rf.cast(is_token, "int32"), axis=steps), name="tokens")
        kept = (rf.masked_select(each, mask=is_token, dims=[steps], out_dim=text)[0] for each in alignment)
        names = ("tokens", "frames", "durations")
        return {name: each.copy_transpose([*rows, text]) for name, each in zip(names, kept, strict=True)}

    def _duration(self, joint: rf.Tensor) -> rf.Tensor:
        """Predict by how many frames a step moves on. Without durations, a token stays at its frame."""
        if not self.duration_head:
            return rf.zeros(joint.remaining_dims(self.words.out_dim), dtype="int32")
        choices = self.duration_head.out_dim
        durations = rf.convert_to_tensor(np.array(self.durations, np.int32), dims=[choices])
        return rf.gather(durations, indices=rf.reduce_argmax(self.duration_head(joint), axis=choices), axis=choices)

    def prepared(self, tensors: Tensors) -> Tensors:
        """Bring a checkpoint's tensors into the forms of these modules. Its one head gives labels and durations."""
        prepared = self.encoder.prepared(tensors)
        for kind in ("weight", "bias"):
            if (head := tensors.get(f"joint.head.{kind}")) is not None:
                labels, durations = np.split(np.asarray(head), [self.words.in_dim.size])
                prepared |= {f"joint.labels.{kind}": labels, f"joint.durations.{kind}": durations}
        for number in range(len(self.lstm)):
            stored = [f"decoder.lstm.{name}_l{number}" for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
            if all(name in tensors for name in stored):
                of_input, of_state, *biases = (tensors[name] for name in stored)
                bias = np.asarray(biases[0], np.float32) + np.asarray(biases[1], np.float32)
                own: Tensors = {"ff_weight": of_input, "rec_weight": of_state, "bias": bias}
                prepared |= {f"decoder.lstm.{number}.{name}": each for name, each in own.items()}
        return prepared
