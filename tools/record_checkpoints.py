"""Records what transformers computes from a tiny checkpoint of each family, so that the tests need no PyTorch.

With names as its arguments, it records only those. The adapters need `peft`.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import tiny_checkpoints as tiny
from tests.support import tiny_tokenizers

Results = dict[str, list[Any]]

_WIDTHS = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_ENCODER = _WIDTHS | {"num_attention_heads": 2, "max_position_embeddings": 20}
_DECODER = _WIDTHS | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
_LLAMA3["original_max_position_embeddings"] = 16
_T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9, "decoder_start_token_id": 0}
_WAV2VEC2 = _WIDTHS | {"num_attention_heads": 2, "conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 4]}
_WAV2VEC2 |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2, "vocab_size": 6}
_WHISPER = {"vocab_size": 48, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 12}
_WHISPER |= {"decoder_start_token_id": 31, "pad_token_id": 30, "bos_token_id": 30, "eos_token_id": 30}
for _stack in ("encoder", "decoder"):
    _WHISPER |= {f"{_stack}_layers": 1, f"{_stack}_attention_heads": 2, f"{_stack}_ffn_dim": 24}
_WHISPER_GENERATION = {
    "lang_to_id": {"<|en|>": 32, "<|de|>": 33},
    "task_to_id": {"translate": 34, "transcribe": 35},
    "no_timestamps_token_id": 36,
    "is_multilingual": True,
    "suppress_tokens": [1, *range(31, 48)],
    "begin_suppress_tokens": [2, 30],
    "max_length": 12,
}


def _batch(row: Any) -> torch.Tensor:
    return torch.tensor(row, dtype=torch.float32 if row.dtype.kind == "f" else torch.int64)[None]


def _encoded(model: Any, _: Path) -> Results:
    rows = tiny.ENDED if model.config.is_encoder_decoder else tiny.TOKENS
    results = {"hidden": [model.base_model(_batch(row))[0][0] for row in rows]}
    if any(hasattr(model, head) for head in ("classifier", "classification_head", "score", "qa_outputs")):
        has_segments = getattr(model.config, "type_vocab_size", 0) > 1
        options = [{"token_type_ids": _batch(row)} if has_segments else {} for row in tiny.SEGMENTS]
        outputs = [model(_batch(row), **own) for row, own in zip(rows, options, strict=True)]
        results["logits"] = [
            each.logits[0] if "logits" in each else torch.cat([each.start_logits, each.end_logits]).T
            for each in outputs
        ]
    return results


def _generated(model: Any, _: Path) -> Results:
    def new_tokens(row: Any, **options: Any) -> torch.Tensor:
        tokens = model.generate(_batch(row), max_new_tokens=tiny.NEW_TOKENS, do_sample=False, **options)[0]
        return tokens[1 if model.config.is_encoder_decoder else len(row) :]

    results = {"tokens": [*map(new_tokens, tiny.TOKENS)]}
    if model.config.is_encoder_decoder:
        results["beam"] = [new_tokens(row, num_beams=4) for row in tiny.TOKENS]
    return results


def _translated(model: Any, _: Path) -> Results:
    """Each row is translated into a language of its own."""

    def new_tokens(row: Any, language: int, **options: Any) -> torch.Tensor:
        options |= {"attention_mask": torch.ones_like(_batch(row)), "forced_bos_token_id": language}
        return model.generate(_batch(row), max_new_tokens=tiny.NEW_TOKENS, **options)[0, 1:]

    searches = {"tokens": new_tokens, "beam": partial(new_tokens, num_beams=4)}
    return {name: [*map(search, tiny.TOKENS, tiny.LANGUAGES)] for name, search in searches.items()}


def _scored(model: Any, folder: Path) -> Results:
    """Also the log probability of each token of a prompt but the first, which shows smaller faults."""
    model.set_attn_implementation("eager")  # The default leaves out a soft cap.
    scores = [model(_batch(row)).logits[0].log_softmax(1)[range(len(row) - 1), row[1:].tolist()] for row in tiny.TOKENS]
    return _generated(model, folder) | {"logprobs": scores}


def _is_wanted(name: str) -> bool:
    return name in (sys.argv[1:] or [name])


def _beams(model: Any, _: Path) -> Results:
    def searched(options: dict[str, Any]) -> list[torch.Tensor]:
        return [model.generate(_batch(row), max_new_tokens=tiny.BEAM_TOKENS, **options)[0][1:] for row in tiny.PROMPTS]

    return {name: searched(options) for name, options in tiny.BEAMS.items()}


def _ctc_logits(model: Any, folder: Path) -> Results:
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = [features(row, sampling_rate=16000, return_tensors="pt").input_values for row in tiny.AUDIO]
    return {"logits": [model(each).logits[0] for each in inputs]}


def _parakeet(model: Any, folder: Path) -> Results:
    """The logits of CTC, or a transducer's tokens with their first frames and their durations."""
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = [features(row, sampling_rate=16000, return_tensors="pt") for row in tiny.LONGER_AUDIO]
    if not model.config.is_encoder_decoder:
        counts = [model._get_subsampling_output_length(each.attention_mask.sum()) for each in inputs]
        return {"logits": [model(**each).logits[0, :count] for each, count in zip(inputs, counts, strict=True)]}
    results: Results = {"tokens": [], "frames": [], "durations": []}
    for each in inputs:
        found = model.generate(**each, max_new_tokens=1000)
        tokens = found.sequences[0]
        moves = found.durations[0]
        durations = moves if hasattr(model.config, "durations") else torch.ones_like(moves)
        for rows, own in zip(results.values(), (tokens, moves.cumsum(0) - moves, durations), strict=True):
            rows.append(own[tokens != model.config.blank_token_id])
    return results


def _transcribed(model: Any, folder: Path) -> Results:
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = [features(row, sampling_rate=16000, return_tensors="pt").input_features for row in tiny.AUDIO]
    start = torch.tensor([[model.config.decoder_start_token_id]])
    no_speech = model.generation_config.no_timestamps_token_id - 1
    searches = [
        model.generate(each, task="transcribe", output_scores=True, return_dict_in_generate=True) for each in inputs
    ]
    prompt = torch.tensor(tiny.PREVIOUS)
    after_prompt = torch.cat([prompt[None], start], 1)
    model.set_attn_implementation("eager")
    attentions = [
        model(each, decoder_input_ids=torch.tensor([tokens]), output_attentions=True).cross_attentions[0][0]
        for each, tokens in zip(inputs, tiny.ALIGNED, strict=True)
    ]
    return {
        "prompted": [model.generate(each, task="transcribe", language="de", prompt_ids=prompt)[0] for each in inputs],
        "prompted_no_speech_prob": [
            model(each, decoder_input_ids=after_prompt).logits[0, -1].softmax(0)[no_speech] for each in inputs
        ],
        "cross_attention": [each.transpose(0, 1)[..., ::10] for each in attentions],
        "avg_logprob": [torch.cat(each.scores).log_softmax(1).amax(1).mean() for each in searches],
        "no_speech_prob": [model(each, decoder_input_ids=start).logits[0, 0].softmax(0)[no_speech] for each in inputs],
        "language": [model.detect_language(each)[0] for each in inputs],
        "tokens": [model.generate(each, task="transcribe")[0] for each in inputs],
    }


def record(
    name: str,
    architecture: str,
    options: dict[str, Any],
    run: Callable[[Any, Path], Results],
    generation: dict[str, Any] | None = None,
    features: Any = None,
    **saving: Any,
) -> None:
    if not _is_wanted(name):
        return
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**options))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder, **saving)
        if features:
            features.save_pretrained(folder)
        files = {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
        if generation:
            files["generation_config.json"] |= generation | {"_from_model_config": False}
        shapes = {key: tensor.shape for key, tensor in load_file(folder / "model.safetensors").items()}
        recorded = {"files": files, "shapes": shapes}
        tiny.write_checkpoint(recorded, folder)
        # Only this class reads the `layer_types` of a Mistral.
        loader = transformers.AutoModelForCausalLM if architecture == "MistralForCausalLM" else model_class
        results = run(loader.from_pretrained(folder).eval(), folder)
    _save(name, recorded, results)


def record_adapter(base: str, architecture: str, run: Callable[[Any, Path], Results], **options: Any) -> None:
    """Its results are those of PEFT's layers, which are not merged."""
    if not _is_wanted(name := f"lora-{base}"):
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny.write_checkpoint(tiny.recording(base), folder / "base")
        labels = {"num_labels": 3} if architecture.endswith("Classification") else {}
        load = partial(getattr(transformers, architecture).from_pretrained, folder / "base", **labels)
        peft.get_peft_model(load(), peft.LoraConfig(r=2, lora_alpha=3, **options)).save_pretrained(folder)
        config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": base}
        shapes = {key: tensor.shape for key, tensor in load_file(folder / "adapter_model.safetensors").items()}
        recorded = {"base": base, "config": config, "shapes": shapes}
        model = peft.PeftModel.from_pretrained(load(), tiny.write_adapter(recorded, folder)).eval().get_base_model()
        _save(name, recorded | {"end": model.config.eos_token_id}, run(model, folder))


def _save(name: str, recorded: dict[str, Any], results: Results) -> None:
    recorded["results"] = {key: [*map(_rounded, rows)] for key, rows in results.items()}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items()]
    (tiny.RECORDINGS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _rounded(row: torch.Tensor) -> Any:
    return np.round(row.double().numpy(), 6).tolist() if row.is_floating_point() else row.tolist()


def record_tokenizers() -> None:
    lines = []
    for name in tiny_tokenizers.CASES | tiny_tokenizers.TRANSLATORS:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_tokenizers.write(name, Path(folder)))
        texts = tiny_tokenizers.TEXTS if name in tiny_tokenizers.CASES else tiny_tokenizers.SOURCES
        ids = [tokenizer(text).input_ids for text in texts]
        pairs = tiny_tokenizers.PAIRS if name in tiny_tokenizers.CASES else []
        cut = [tokenizer(*each, truncation=True, max_length=tiny_tokenizers.LIMIT) for each in pairs]
        results = {
            "ids": ids,
            "texts": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
            "pairs": [[each.input_ids, each.get("token_type_ids", [0] * len(each.input_ids))] for each in cut],
        }
        lines.append(f"{json.dumps(name)}: {json.dumps(results, separators=(',', ':'))}")
    (tiny.RECORDINGS / "tokenizers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


@torch.no_grad()
def main() -> None:
    tiny.RECORDINGS.mkdir(exist_ok=True)
    if _is_wanted("tokenizers"):
        record_tokenizers()
    encoder = partial(record, run=_encoded)
    encoder("bert", "BertForSequenceClassification", _ENCODER | {"num_labels": 3})
    encoder("roberta", "RobertaForSequenceClassification", _ENCODER)
    encoder("xlm-roberta", "XLMRobertaForTokenClassification", _ENCODER | {"hidden_act": "gelu_new"})
    encoder("mpnet", "MPNetModel", _ENCODER)
    distilbert = {"vocab_size": 40, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
    encoder("distilbert", "DistilBertForSequenceClassification", distilbert | {"max_position_embeddings": 20})
    encoder("bert-answers", "BertForQuestionAnswering", _ENCODER)
    modern = _ENCODER | {"local_attention": 4, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
    modern |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    encoder("modernbert", "ModernBertForSequenceClassification", modern | {"local_rope_theta": 20.0})
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    encoder("modernbert-tokens", "ModernBertForTokenClassification", modern | biases)
    padding = {"pad_token_id": int(tiny.TOKENS[0][-1])}
    encoder("qwen3-reranker", "Qwen3ForSequenceClassification", _DECODER | padding | {"head_dim": 8, "num_labels": 1})
    encoder("gemma3-embedder", "Gemma3TextModel", _DECODER | {"head_dim": 8, "sliding_window": 4})

    decoder = partial(record, run=_generated)
    decoder("llama", "LlamaForCausalLM", _DECODER | {"rope_parameters": _LLAMA3, "mlp_bias": True})
    decoder("mistral", "MistralForCausalLM", _DECODER | {"sliding_window": 3})
    alternating = {"sliding_window": 3, "head_dim": 4, "layer_types": ["full_attention", "sliding_attention"]}
    decoder("mistral-alternating", "MistralForCausalLM", _DECODER | alternating)
    windows = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    decoder("qwen2", "Qwen2ForCausalLM", _DECODER | windows, generation={"repetition_penalty": 1.5})
    decoder("qwen3", "Qwen3ForCausalLM", _DECODER | {"head_dim": 8, "tie_word_embeddings": True})
    scored = partial(record, run=_scored)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 20.0}
    scored("qwen3-yarn", "Qwen3ForCausalLM", _DECODER | {"head_dim": 16, "rope_parameters": yarn})
    phi3 = {"pad_token_id": 0, "eos_token_id": 2, "hidden_size": 32, "original_max_position_embeddings": 32}
    longrope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
    phi3 |= {"sliding_window": 5, "rope_parameters": longrope | {"partial_rotary_factor": 0.75, "rope_theta": 50.0}}
    scored("phi3", "Phi3ForCausalLM", _DECODER | phi3)
    gemma = _DECODER | {"head_dim": 8, "query_pre_attn_scalar": 6, "sliding_window": 4}
    scored("gemma2", "Gemma2ForCausalLM", gemma | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0})
    ropes = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_theta": 30.0}}
    scored("gemma3", "Gemma3ForCausalLM", gemma | {"sliding_window_pattern": 2, "rope_parameters": ropes})
    mixture = _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
    scored("mixtral", "MixtralForCausalLM", mixture)
    scored("mixtral-fused", "MixtralForCausalLM", mixture | {"sliding_window": 4}, save_original_format=False)
    mixture = _DECODER | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "head_dim": 8}
    scored("qwen3-moe", "Qwen3MoeForCausalLM", mixture | {"decoder_sparse_step": 2})
    mixture |= {"norm_topk_prob": True, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 3}
    scored("qwen3-moe-fused", "Qwen3MoeForCausalLM", mixture, save_original_format=False)
    gpt2 = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    decoder("gpt2", "GPT2LMHeadModel", gpt2 | {"bos_token_id": 2, "eos_token_id": 2})
    decoder("t5", "T5ForConditionalGeneration", _T5)
    flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    decoder("flan-t5", "T5ForConditionalGeneration", _T5 | flan)
    record("t5-beams", "T5ForConditionalGeneration", _T5 | flan, _beams, {"num_beams": 3, "eos_token_id": [1, 5, 9]})
    bart = {"vocab_size": 40, "d_model": 16, "max_position_embeddings": 20, "scale_embedding": True}
    for stack in ("encoder", "decoder"):
        bart |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 24}
    rules = {"forced_bos_token_id": 0, "min_length": 5, "no_repeat_ngram_size": 2, "eos_token_id": [2, 5, 9]}
    decoder("bart", "BartForConditionalGeneration", bart, generation=rules | {"length_penalty": 2.0})
    encoder("bart-labels", "BartForSequenceClassification", bart | {"num_labels": 3})
    marian = bart | {"pad_token_id": 39, "decoder_start_token_id": 39, "activation_function": "swish"}
    rules = {
        "bad_words_ids": [[39], [0], [32, 32], [21, 21, 21], [39, 19]],
        "min_new_tokens": 3,
        "renormalize_logits": True,
    }
    decoder("marian", "MarianMTModel", marian, generation=rules | {"eos_token_id": [0, 5, 9]})
    padding = {"pad_token_id": int(tiny.TOKENS[0][3])}  # It has no position.
    record("m2m_100", "M2M100ForConditionalGeneration", bart | padding, _translated)

    adapter = partial(record_adapter, run=_scored, task_type="CAUSAL_LM")
    modules = ["q_proj", "down_proj", "embed_tokens"]
    patterns = {"alpha_pattern": {"down_proj": 1}, "rank_pattern": {"q_proj": 3}}
    adapter("qwen3", "Qwen3ForCausalLM", target_modules=modules, use_rslora=True, **patterns)
    adapter("gpt2", "GPT2LMHeadModel", target_modules="all-linear", bias="lora_only")
    adapter("phi3", "Phi3ForCausalLM", target_modules="all-linear", modules_to_save=["lm_head"])
    record_adapter("mpnet", "MPNetForSequenceClassification", _encoded, task_type="SEQ_CLS", target_modules=["q", "v"])

    ctc = partial(record, run=_ctc_logits, features=transformers.Wav2Vec2FeatureExtractor())
    ctc("wav2vec2", "Wav2Vec2ForCTC", _WAV2VEC2)
    large = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
    ctc("wav2vec2-norm-first", "Wav2Vec2ForCTC", _WAV2VEC2 | large)
    parakeet = partial(record, run=_parakeet, features=transformers.ParakeetFeatureExtractor(feature_size=16))
    conformer = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    conformer |= {"num_mel_bins": 16, "subsampling_conv_channels": 4, "conv_kernel_size": 5}
    parakeet("parakeet-ctc", "ParakeetForCTC", {"encoder_config": conformer, "vocab_size": 6, "pad_token_id": 0})
    conformer |= dict.fromkeys(["attention_bias", "convolution_bias", "scale_input"], False)
    transducer = {"encoder_config": conformer, "vocab_size": 6, "blank_token_id": 1, "decoder_hidden_size": 12}
    start = {"decoder_start_token_id": 1}
    parakeet("parakeet-rnnt", "ParakeetForRNNT", transducer | {"max_symbols_per_step": 3}, generation=start)
    durations = {"suppress_tokens": [6, 7, 8]}
    parakeet("parakeet-tdt", "ParakeetForTDT", transducer | {"durations": [0, 1, 2]}, generation=start | durations)
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    record("whisper", "WhisperForConditionalGeneration", _WHISPER, _transcribed, _WHISPER_GENERATION, features)


if __name__ == "__main__":
    main()
