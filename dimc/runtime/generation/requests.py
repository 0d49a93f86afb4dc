"""One request as the scheduler sees it: its tokens, how many of them its stream has, and when it ends."""

from collections.abc import Collection, Sequence

from dimc.format.dtypes import Array
from dimc.runtime.caches.pages import Lease
from dimc.runtime.generation.results import Generation, NewToken
from dimc.runtime.generation.sampling import Sampler, Sampling
from dimc.runtime.generation.text import Decode, Detokenizer, Spelling, StopStrings


class GenerationRequest:
    def __init__(
        self,
        prompt: list[int],
        most_new: float,
        end: Collection[int],
        stop: Sequence[str],
        sampling: Sampling,
        decode: Decode | None,
    ) -> None:
        self.generation = Generation()
        self.tokens = [*prompt]
        self.lease: Lease | None = None
        self.fed = 0
        self.last_step = 0
        self._most_tokens = len(prompt) + most_new
        self._end = end
        self._sampler = Sampler(sampling, prompt)
        spelling = decode if decode is None or isinstance(decode, Spelling) else Spelling(decode)
        self._detokenizer = Detokenizer(spelling, prompt, spelling.open_endings) if spelling else None
        self._stops = StopStrings(stop, spelling.special_tokens() if spelling else {})

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed

    def advance(self, logits: Array) -> NewToken:
        token = self._sampler.choose(logits)
        self.tokens.append(token)
        is_end = token in self._end
        is_last = is_end or len(self.tokens) >= self._most_tokens
        mark = self._stops.marks.get(token, "")
        text = ""
        if self._detokenizer and not is_end:
            text += self._detokenizer.add(token)
        if self._detokenizer and (is_last or mark):
            text += self._detokenizer.rest()
        text = self._stops.add(text + mark, is_last=is_last)
        if is_end or self._stops.is_found:
            return NewToken(token, text, "stop")
        return NewToken(token, text, "length" if is_last else None)
