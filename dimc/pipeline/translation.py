"""Tells a translation model its languages, by the tokens that its tokenizer has for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from dimc.errors import suggest
from dimc.runtime.generation.sampling import OptionError

_MOST_LISTED = 12


@dataclass(frozen=True)
class Direction:
    """The tokens that stand `before` and `after` each text, and those with which its translation has to begin."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()
    decoder_prompt: Sequence[int] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any], source: object = None, target: object = None) -> Self:
        """Make the direction between two language codes. Where one is None, the checkpoint decides."""
        own = cls.of_source(settings, source)
        languages = settings.get("languages", {})
        tokens = languages.get("tokens", {})
        if (forced := settings.get("forced_language")) and target is None:
            return replace(own, decoder_prompt=forced)
        if forced is not None:
            code = languages.get("target") if target is None else target
            return replace(own, decoder_prompt=[_token(tokens, "target_language", code)])
        if target is None:
            return own
        if not tokens or languages["place"] != "target":
            raise OptionError("target_language", "this model has no languages to choose from")
        return cls(before=[_token(tokens, "target_language", target)])

    @classmethod
    def of_source(cls, settings: Mapping[str, Any], source: object = None) -> Self:
        """Make a direction that names only the source language."""
        languages = settings.get("languages", {})
        if languages.get("tokens") and languages["place"] != "target":
            token = _token(languages["tokens"], "source_language", languages["source"] if source is None else source)
            return cls(before=[token]) if languages["place"] == "before" else cls(after=[token])
        if source is not None:
            raise OptionError("source_language", "this model is not told the language of its text")
        return cls()

    def framed(self, ids: Sequence[int]) -> list[int]:
        return [*self.before, *ids, *self.after]

    def search_inputs(self, prompts: Sequence[Sequence[int]], limit: int) -> dict[str, Any]:
        """The inputs of `generate` and `generate_beam`."""
        language = {"language": [*self.decoder_prompt] * len(prompts)} if self.decoder_prompt else {}
        return {"prompt": prompts, "max_new_tokens": limit, **language}


def _token(tokens: Mapping[str, int], option: str, code: object) -> int:
    if isinstance(code, str) and code in tokens:
        return tokens[code]
    listed = ", ".join([*tokens][:_MOST_LISTED]) or "none that its tokenizer lists"
    listed += f" and {len(tokens) - _MOST_LISTED} more" if len(tokens) > _MOST_LISTED else ""
    if code is None:
        raise OptionError(option, f"this model needs a {option}; it has {listed}")
    raise OptionError(
        option, f"this model has no language {code!r:.60}{suggest(str(code)[:60], tokens)}; it has {listed}"
    )
