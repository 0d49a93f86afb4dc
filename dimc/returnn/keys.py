"""The keys that RETURNN's PyTorch backend reads from a config, and what dimc does about each.

Any other name is a variable of the config's own. `tools/check_returnn_keys.py` compares this with RETURNN's source.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dimc.errors import DimcError
from dimc.returnn.config import ReturnnConfig


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HONOURED = _names("""
    behavior_version extern_data model_outputs get_model forward_step train_step task startup_callback
    default_float_dtype random_seed
    load load_epoch epoch start_epoch num_epochs model import_model_train_epoch1 preload_from_files
    load_model_post_hooks
    optimizer learning_rate learning_rates min_learning_rate dynamic_learning_rate learning_rate_control
    gradient_clip gradient_clip_global_norm accum_grad_multiple_step num_allowed_consec_invalid_gradient_steps
    grad_scaler torch_amp stop_on_nonfinite_train_score
    rf_dropout_broadcast rf_att_dropout_broadcast rf_use_consistent_same_padding
    rf_use_mask rf_use_mask_BatchNorm rf_conformer_conv_norm_use_mask rf_batch_norm_distributed
""")

# By the reason why they cannot change what a step makes of a row.
WITHOUT_EFFECT = {
    "the caller reads the data and makes the batches": _names("""
        train dev eval eval_datasets forward_data search_data need_data use_dummy_datasets dummy_dataset_num_seqs
        train_dummy_dataset_num_seqs batch_size forward_batch_size packed_batch_size max_seqs max_seq_length
        min_seq_length chunking min_chunk_size sort_dataset online_shuffle_batches torch_batching torch_dataloader_opts
        allow_skipping_seqs_in_forward forward_auto_split_batch_on_oom cache_size file_cache_opts start_batch
    """),
    "the caller gets the outputs and saves the state": _names("""
        forward_callback output_file save_interval cleanup_old_models apply_cleanup_old_models_to_optim_states dry_run
    """),
    "the caller passes a rate that is controlled": _names("""
        check_learning_rates learning_rate_file learning_rate_decay learning_rate_growth pretrain_learning_rate
        learning_rate_control_error_measure learning_rate_control_min_num_epochs_per_new_lr
        learning_rate_control_relative_error_relative_lr newbob_error_threshold newbob_learning_rate_decay
        newbob_learning_rate_growth newbob_multi_num_epochs newbob_multi_update_interval
        newbob_relative_error_div_by_old newbob_relative_error_grow_threshold newbob_relative_error_threshold
    """),
    "a row alone has no padding": _names("""
        rf_use_mask_conv rf_use_mask_transposed_conv rf_use_mask_pool rf_use_mask_stft rf_use_mask_window
        rf_use_mask_scatter rf_scatter_use_fixed_masking rf_specaugment_num_masks_per_seq
    """),
    "the build chooses the devices, the kernels and the rounding": _names("""
        backend device torch_distributed torch_cuda_graph reset_dev_memory_caches PYTORCH_CUDA_ALLOC_CONF rf_native_opt
        rf_packed_att_fast_paths packed_fallback_allowed rf_module_output_keep_dtype onnx_export
    """),
    "they concern logs and RETURNN's own process": _names("""
        log log_format log_verbosity log_batch_size log_grad_norm calculate_exp_loss use_tensorboard tensorboard_opts
        torch_log_memory_usage torch_profile watch_memory use_lovely_tensors rf_packed_warn_regap debug_grad_summaries
        debug_shell_before_train_loop ipython patch_atfork use_hot_reloading use_train_proc_manager
        EnableAutoNumpySharedMemPickling stop_for_resubmission_when_low_time_left stop_for_resubmission_safety_factor
    """),
    "they belong to TensorFlow, or to tasks that run no step": _names("""
        network use_tensorflow use_horovod distributed_tf tf_session_opts num_inputs num_outputs forward_use_search
        combine_labels search_do_eval search_output_file search_output_file_format search_output_layer
        eval_output_file eval_output_file_per_seq output_per_seq_file_format output_per_seq_format loss_name
        analyze_dataset data_key target statistics statistics_dtype statistics_save_prefix web_server_port
    """),
}


@dataclass(frozen=True)
class RefusedKey:
    """A key that is refused unless its value is None or `is_neutral`."""

    reason: str
    is_neutral: Callable[[Any], bool] = lambda value: not value
    is_of_training: bool = True


_NOT_IN_PYTORCH = _names("""
    grad_clip gradient_clip_norm gradient_clip_avg_norm global_norm_tag gradient_clip_global_norm_tag
    grad_norm_to_clip_to_zero maximize_grad_norm gradient_nan_inf_filter
""")
_LEAST_INFINITY = 1e4  # After a softmax, nothing is left of a score that is masked with this.

REFUSED: Mapping[str, RefusedKey] = {
    "inf_value": RefusedKey("masked scores are left out altogether", lambda value: value >= _LEAST_INFINITY, False),
    "gradient_noise": RefusedKey("its updates add no noise"),
    "torch_optimizer_step": RefusedKey("its updates are not PyTorch's code"),
    "epoch_start": RefusedKey("an artifact has no epochs, and the function could change the model"),
    "epoch_end": RefusedKey("an artifact has no epochs, and the function could change the model"),
    "decouple_constraints": RefusedKey("RETURNN's PyTorch backend cannot either", bool),
    **dict.fromkeys(sorted(_NOT_IN_PYTORCH), RefusedKey("RETURNN's PyTorch backend cannot either")),
}
KNOWN = HONOURED.union(REFUSED, *WITHOUT_EFFECT.values())


def require_supported(config: ReturnnConfig, *, is_training: bool) -> None:
    """Refuse a key that would change a result, and a switch of the frontend that is newer than this table."""
    for key, value in config.typed_dict.items():
        if key.startswith("rf_") and isinstance(value, bool) and key not in KNOWN:
            raise DimcError(f"dimc does not know the config's {key}, which may be an option of RETURNN's frontend")
        refusal = REFUSED.get(key)
        if not refusal or value is None or (refusal.is_of_training and not is_training):
            continue
        if not refusal.is_neutral(value):
            action = "train" if refusal.is_of_training else "compile"
            raise DimcError(f"dimc cannot {action} with the config's {key}: {refusal.reason}")
