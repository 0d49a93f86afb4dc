"""PTX as `--emit=ptx` shows it."""

import re
from collections.abc import Sequence


def join_ptx(modules: Sequence[str]) -> str:
    """Several PTX modules as one that `ptxas` accepts: one header, and each module's own symbols kept apart."""
    header = re.compile(r"^\.(?:version|target|address_size)\b.*\n", re.MULTILINE)
    declared = re.compile(
        r"^(?:\.\w+ +)*\.(?:func|global|shared|const)\b(?:\s*\([^)]*\))?[^(\[;=]*?([\w$]+)\s*[(\[;=]", re.MULTILINE
    )
    # The headers differ only in their versions, and the newest serves all.
    parts = [max(("".join(header.findall(module)) for module in modules), default="")]
    entries: set[str] = set()
    for number, module in enumerate(modules):
        body = header.sub("", module.rstrip("\0"))
        own = set(re.findall(r"\.entry (\S+?)\(", body))
        for symbol in {*declared.findall(body), *(own & entries)}:
            body = re.sub(rf"(?<![\w$]){re.escape(symbol)}(?![\w$])", f"{symbol}_{number}", body)
        entries |= own
        parts.append(body)
    return "".join(parts)
