"""The keys of a DeepSpeed JSON, and what we do with each. DeepSpeed's own schema can't be imported without torch."""

ZERO = "zero_optimization"
OFFLOADS = ("offload_optimizer", "offload_param")

# Keys that we read ourselves.
READ = """zero_optimization optimizer scheduler fp16 bf16 torch_autocast gradient_clipping gradient_accumulation_steps
train_batch_size train_micro_batch_size_per_gpu communication_data_type data_types""".split()  # noqa: SIM905
# Keys for what we do in our own way, such as logging and saving.
UNUSED = """steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger timers
tensorboard wandb csv_monitor comet checkpoint activation_checkpointing aio prescale_gradients gradient_predivide_factor
sparse_gradients seq_parallel_communication_data_type dataloader_drop_last compile""".split()  # noqa: SIM905
# Keys that only allow what we do in any case.
PERMISSIONS = ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "fp32_allreduce")
# Keys that would change what is computed, or by what, with the remedy for each.
UNSUPPORTED = {
    "amp": "Use fp16 or bf16.",
    "tensor_parallel": "Use tp.yaml.",
    "sequence_parallel_size": "Use sp.yaml.",
    **dict.fromkeys(
        """pipeline compression_training quantize_training data_efficiency curriculum_learning progressive_layer_drop
        sparse_attention elasticity autotuning hybrid_engine disable_allgather""".split(),  # noqa: SIM905
        "Remove it.",
    ),
}
TOP_LEVEL = (*READ, *UNUSED, *PERMISSIONS, *UNSUPPORTED, "bfloat16")

# Under `zero_optimization`: what DeepSpeed is given, by the type of its value. With each, the losses stay the same.
ZERO_SWITCHES = """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions
overlap_comm""".split()  # noqa: SIM905
ZERO_SIZES = """reduce_bucket_size allgather_bucket_size sub_group_size stage3_prefetch_bucket_size
stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_max_live_parameters
stage3_max_reuse_distance""".split()  # noqa: SIM905
# These change only speed, logs or checkpoints, and are kept from DeepSpeed. The first two move weights away from where
# `parallel/zero.py` reads and writes them, and the run would train a scrambled model.
ZERO_UNUSED = """round_robin_gradients zero_hpz_partition_size parameter_alignment retain_gpu_grad_partition_until_step
stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential stage3_module_granularity_threshold leaf_module
ignore_unused_parameters memory_efficient_linear override_module_apply log_trace_cache_warnings enable_sanity_checks
stage3_gather_16bit_weights_on_model_save load_from_fp32_weights elastic_checkpoint legacy_stage1 aio
pipeline_loading_checkpoint compute_grad_norm save_muon_momentum_buffer_in_memory""".split()  # noqa: SIM905
ZERO_LOSSY = """zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights
zeropp_loco_param""".split()  # noqa: SIM905
ZERO_UNSUPPORTED = ("zenflow", "reflow", "mics_shard_size", "mics_hierarchical_params_gather")
ZERO_KEYS = (
    "stage",
    *OFFLOADS,
    *ZERO_SWITCHES,
    *ZERO_SIZES,
    *ZERO_UNUSED,
    *ZERO_LOSSY,
    *ZERO_UNSUPPORTED,
)

# Older spellings under `zero_optimization`. DeepSpeed also takes each `stage3_` key without that prefix.
OLD_OFFLOADS = {"cpu_offload": OFFLOADS[0], "cpu_offload_param": OFFLOADS[1], "cpu_offload_params": OFFLOADS[1]}
OLD_PIN_MEMORY = "cpu_offload_use_pin_memory"
RENAMED = {key.removeprefix("stage3_"): key for key in ZERO_KEYS if key.startswith("stage3_")} | {
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"
}

# Under `offload_optimizer` and `offload_param`. The rest of its keys are for NVMe, or for DeepSpeed's own optimizer.
OFFLOAD_READ = ("device", "pin_memory", "ratio", "super_offload")
