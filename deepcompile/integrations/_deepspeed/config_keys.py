"""The fate of each key in DeepSpeed 0.20.3's config. Nested keys are joined by dots."""

from typing import Any

import torch

DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float", "torch.float32"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half", "torch.float16"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), torch.bfloat16),
}


def _keys(section: str, names: str) -> list[str]:
    return [f"{section}.{name}".lstrip(".") for name in names.split()]


# Key: (type, default, least value). A tuple in place of the type lists the choices.
SUPPORTED: dict[str, tuple[Any, Any, float | None]] = {
    "train_batch_size": (int, None, 1),
    "train_micro_batch_size_per_gpu": (int, None, 1),
    "gradient_accumulation_steps": (int, None, 1),
    "gradient_clipping": (float, 1.0, 0),
    "dataloader_drop_last": (bool, False, None),
    "communication_data_type": (tuple(DTYPES), None, None),
    "data_types.grad_accum_dtype": (tuple(DTYPES), None, None),
    "data_types.keep_in_fp32_modules": (list, [], None),
    "optimizer.type": (str, None, None),
    "optimizer.params": (dict, {}, None),
    "scheduler.type": (str, None, None),
    "scheduler.params": (dict, {}, None),
    "bf16.enabled": (bool, False, None),
    "bf16.check_grad_overflow": (bool, True, None),
    "fp16.enabled": (bool, False, None),
    "fp16.auto_cast": (bool, False, None),
    "fp16.loss_scale": (float, 0.0, 0),
    "fp16.initial_scale_power": (int, 16, 0),
    "fp16.loss_scale_window": (int, 1000, 1),
    "fp16.hysteresis": (int, 2, 0),
    "fp16.consecutive_hysteresis": (bool, False, None),
    "fp16.min_loss_scale": (float, 1.0, 0),
    "zero_optimization.stage": ((0, 1, 2, 3, "auto"), 0, None),
    "zero_optimization.reduce_bucket_size": (int, None, 1),
    "zero_optimization.allgather_bucket_size": (int, None, 0),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), "none", None),
    "zero_optimization.cpu_offload": (bool, False, None),
    "zero_optimization.zero_hpz_partition_size": (int, 1, 0),
    "zero_optimization.mics_shard_size": (int, -1, -1),
    "checkpoint.writer.decoupled": (bool, False, None),
    "compile.deepcompile": (bool, False, None),
    "compile.offload_opt_states": (bool, False, None),
}

# No other number may exceed 1e300. A larger loss scale would be infinite in fp32.
MOST = {"fp16.initial_scale_power": 127, "fp16.loss_scale": 2.0**127, "fp16.min_loss_scale": 2.0**127}

# These tune DeepSpeed's internals or its logging, and leave the results alone.
IGNORED = {
    *_keys(
        "",
        """activation_checkpointing aio comet comms_logger csv_monitor datastates disable_allgather
        disable_python_gc dump_state flops_profiler gradient_predivide_factor log_level memory_breakdown
        prescale_gradients seq_parallel_communication_data_type steps_per_print tensorboard timers
        use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.legacy_fusion
        bf16.immediate_grad_update comms_config monitor_config""",
    ),
    *_keys(
        "zero_optimization",
        """allgather_partitions compute_grad_norm contiguous_gradients cpu_offload_param
        cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks ignore_unused_parameters
        leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear
        offload_param overlap_comm override_module_apply parameter_alignment pipeline_loading_checkpoint
        reduce_scatter reflow retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory sub_group_size use_multi_rank_bucket_allreduce
        mics_hierarchical_params_gather""",
    ),
    *(
        f"zero_optimization.{prefix}{name}"
        for prefix in ("", "stage3_")
        for name in _keys(
            "",
            """allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
            max_live_parameters max_reuse_distance model_persistence_threshold module_granularity_threshold
            param_persistence_threshold prefetch_bucket_size use_all_reduce_for_fetch_params""",
        )
    ),
    *_keys(
        "zero_optimization.offload_optimizer",
        """buffer_count cpuadam_cores_perc fast_init nvme_path pin_memory pipeline_read pipeline_write ratio
        super_offload""",
    ),
    *_keys(
        "compile",
        """autoep_non_moe debug_log double_buffer free_activation free_activation_threshold
        keep_all_input_tensors keep_int_input_tensors offload_activation offload_activation_pin_memory
        offload_parameters symmetric_memory sync_after_allgather sync_after_reduce sync_before_allgather
        sync_before_reduce backend disable enabled kwargs""",
    ),
}

# So do all keys of these sections, but for the supported ones.
MOSTLY_IGNORED = {"checkpoint"}

# Of those, these take effect if they are true, name the CPU, or hold cpu_checkpointing.
# Each gives a keyword of prepare() and its value.
OFFLOADS = {
    "zero_optimization.offload_param": ("offload_params", True),
    "zero_optimization.cpu_offload_param": ("offload_params", True),
    "activation_checkpointing": ("offload_activations", "auto"),
    "compile.offload_parameters": ("offload_params", "auto"),
    "compile.offload_activation": ("offload_activations", "auto"),
}

# These would change the results. Each is accepted with one of the values listed, or with "enabled": false.
UNSUPPORTED: dict[str, tuple] = {
    **dict.fromkeys(
        _keys(
            "",
            """amp autotuning compression_training curriculum_learning data_efficiency deterministic_mode
            eigenvalue elasticity expert_parallel graph_harvesting hybrid_engine nebula pipeline
            progressive_layer_drop quantization quantize_training sparse_attention sparse_gradients
            torch_autocast weight_quantization fp16.fp16_master_weights_and_grads
            bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states data_types.param_dtype
            data_types.buffer_dtype data_parallel_size zero_optimization.zero_quantized_weights
            zero_optimization.zero_quantized_nontrainable_weights zero_optimization.zero_quantized_gradients
            zero_optimization.zeropp_loco_param""",
        ),
        (False, {}),
    ),
    "zero_optimization.zenflow": (),
    "gradient_allreduce_op": ("mean",),
    "managed_gradient_accumulation": (True,),
    "sequence_parallel_size": (1,),
    "tensor_parallel": ({}, {"autotp_size": 0}, {"autotp_size": 1}),
    "compile.passes": ([], ["z1"], ["z3"]),
}
