"""Chat templates in the manner of each family, and a tiny random model that speaks in bytes."""

import json

from tests.support.tiny_checkpoints import write_checkpoint
from tests.support.tiny_tokenizers import write

_TURNS = """{% if tools %}<|system|>{{ tools | tojson }}</s>{% endif %}
{% for m in messages %}<|{{ m.role }}|>@THOUGHT{{ m.content or '' }}{% if m.tool_calls %}
@CALLS{% endif %}</s>{% endfor %}
<|assistant|>"""
_EACH = "{% for c in m.tool_calls %}@CALL{% endfor %}"
_OBJECT = '{"name": "{{ c.function.name }}", "@KEY": {{ c.function.arguments | tojson }}}'
_CALLS = {
    "hermes": _EACH.replace("@CALL", f"{{{{ '\\n' }}}}<tool_call>\n{_OBJECT}\n</tool_call>").replace(
        "@KEY", "arguments"
    ),
    "llama": "{# <|start_header_id|> #}" + _EACH.replace("@CALL", _OBJECT).replace("@KEY", "parameters"),
    "mistral": "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "newer-mistral": _EACH.replace(
        "@CALL", "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    ),
}
TEMPLATES = {name: _TURNS.replace("@CALLS", calls).replace("@THOUGHT", "") for name, calls in _CALLS.items()}
TEMPLATES["thinking"] = (
    _TURNS.replace("@CALLS", _CALLS["hermes"]).replace(
        "@THOUGHT", "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    )
    + "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{{ '<think>\\n' if opens }}"
)
TEMPLATES["plain"] = "{% for m in messages %}<|{{ m.role }}|>{{ m.content + '</s>' }}{% endfor %}<|assistant|>"
ROLES = ["<|user|>", "<|system|>", "<|assistant|>", "<|tool|>"]
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
VOCAB = 288  # More than the tokenizer has, as in many checkpoints.

PLACE = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}, "required": ["city"]}
PLACE["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Of today", "parameters": PLACE}},
    {"type": "function", "function": {"name": "now"}},
]
HELLO = [{"role": "user", "content": "Hello"}]


def write_tokenizer(folder, template, *, has_marker_tokens=True):
    special = [*ROLES, *(MARKERS if has_marker_tokens else [])]
    return write("qwen2", folder, chat_template=template, additional_special_tokens=special, eos_token="</s>")


def write_agent(folder, template=TEMPLATES["hermes"]):
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config |= {"num_hidden_layers": 1, "vocab_size": VOCAB, "max_position_embeddings": 2048, "eos_token_id": 2}
    shapes = {"model.embed_tokens": (VOCAB, 16), "lm_head": (VOCAB, 16), "model.norm": (16,)}
    layers = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    shapes |= {f"model.layers.0.{name}": (16, 16) for name in layers}
    shapes |= {f"model.layers.0.{name}_layernorm": (16,) for name in ("input", "post_attention")}
    folder.mkdir()
    write_tokenizer(folder, template)
    options = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}
    files = {"config.json": config, "tokenizer_config.json": options}
    return write_checkpoint(
        {"files": files, "shapes": {f"{name}.weight": each for name, each in shapes.items()}}, folder
    )
