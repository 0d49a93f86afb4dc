"""The languages and tasks that Whisper's prompt can name, and those that a tuned checkpoint has chosen."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from dimc.models.config import Config

# Each code, and the names that a checkpoint may give in its place.
_LANGUAGES = """
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian,
    bn bengali, bo tibetan, br breton, bs bosnian, ca catalan valencian, cs czech, cy welsh, da danish, de german,
    el greek, en english, es spanish castilian, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french,
    gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian haitian_creole,
    hu hungarian, hy armenian, id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian,
    kk kazakh, km khmer, kn kannada, ko korean, la latin, lb luxembourgish letzeburgesch, ln lingala, lo lao,
    lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay,
    mt maltese, my myanmar burmese, ne nepali, nl dutch flemish, nn nynorsk, no norwegian, oc occitan,
    pa punjabi panjabi, pl polish, ps pashto pushto, pt portuguese, ro romanian moldavian moldovan, ru russian,
    sa sanskrit, sd sindhi, si sinhala sinhalese, sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian,
    su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish,
    tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese mandarin
"""
CODES = {name.replace("_", " "): code for code, *names in map(str.split, _LANGUAGES.split(",")) for name in names}


@dataclass(frozen=True)
class PromptTokens:
    """The tokens of Whisper's prompt.

    A model that knows only English has no `languages` and no `tasks`. Without a `language`, a model detects it.
    """

    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    language: int | None
    translates: bool

    @classmethod
    def of(cls, config: Config, generation: Config) -> Self:
        """Read the prompt's defaults.

        As in transformers, `language` and `task` come before the `forced_decoder_ids` of either file.
        """
        numbers = generation.within("lang_to_id")
        names = numbers.options if generation.get("is_multilingual", True) else {}
        languages = {name.strip("<|>"): numbers.count(name) for name in names}
        tasks = {task: generation.within("task_to_id").count(task) for task in ("transcribe", "translate") if names}
        if generation.get("language", "") or generation.get("task", ""):
            task = generation.choice("task", tasks or ["transcribe"], "transcribe")
            return cls(languages, tasks, _named_language(generation, languages), task == "translate")
        file = config if generation.options.get("forced_decoder_ids") is None else generation
        forced = _forced(file, [*languages.values(), *tasks.values(), generation.count("no_timestamps_token_id")])
        language = next((token for token in forced if token in languages.values()), None)
        return cls(languages, tasks, language, tasks.get("translate") in forced)


def _named_language(generation: Config, languages: Mapping[str, int]) -> int | None:
    name = generation.get("language", "").lower().strip("<|>")
    code = CODES.get(name, name)
    supported = [*languages] or ["en"]
    if code and code not in supported:
        raise generation.error("language", f"dimc supports the codes {', '.join(supported)}, and their names")
    return languages.get(code)


def _forced(file: Config, known: list[int]) -> list[int]:
    pairs = file.get("forced_decoder_ids", list[object]())
    tokens = [pair[1] for pair in pairs if isinstance(pair, list) and len(pair) == 2]
    if len(tokens) < len(pairs) or any(token not in [None, *known] for token in tokens):
        reason = "dimc supports pairs of a position and a token of lang_to_id, task_to_id or no_timestamps_token_id"
        raise file.error("forced_decoder_ids", reason)
    return [token for token in tokens if token is not None]
