"""vLLM's engine flags that Outlast does not act on, from 0.4 to 0.36. `with_vllm_flags` explains the notation.

A flag is ignored only if it tunes how vLLM computes or logs, or is a detail of a flag that is refused.
"""

_KERNELS = """
    attention_backend= attention_config= compilation_config= cudagraph_capture_sizes=... disable_cascade_attn
    enable_flashinfer_autotune gdn_prefill_backend= ir_op_priority= kda_decode_backend= kda_prefill_backend=
    kernel_config= linear_backend= mamba_backend= mamba_config= mamba_prefill_backend= mamba_ssu_algorithm=
    max_context_len_to_capture= max_cudagraph_capture_size= max_seq_len_to_capture= moe_backend=
    monokernel optimization_level= performance_mode= replayssm_buffer_len= sparse_indexer_topk_backend= use_fp64_gumbel
    use_replayssm additional_config= engram_config= guided_decoding_backend= allow_deprecated_quantization
"""
_SCHEDULER = """
    async_scheduling async_scheduling_depth= cache_aware_admission_threshold= cache_aware_admission_window=
    disable_async_output_proc disable_chunked_mm_input enable_chunked_prefill long_prefill_token_threshold=
    long_prefill_token_threshold_adaptive num_scheduler_steps=1 preemption_mode= prefill_schedule_interval=
    num_lookahead_slots=0 scheduler_delay_factor=0 scheduler_reserve_full_isl stream_interval= watermark=
"""
_CACHES = """
    block_size=16 disable_hybrid_kv_cache_manager enable_cumem_allocator enable_extensible_kv_cache
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint kv_cache_dtype_skip_layers=...
    kv_offloading_backend= kv_sharing_fast_prefill mamba_block_size= mamba_cache_dtype= mamba_cache_philox_rounds=
    mamba_ssm_cache_dtype= max_async_kv_loads_per_step= max_num_inflight_kv_loads= prefix_cache_retention_interval=
    prefix_caching_hash_algo= prefix_match_unit= swa_bounded_replay swap_space= use_v2_block_manager
"""
_PROCESSES = """
    all2all_backend= all2all_timeout_seconds= cp_kv_cache_interleave_size=
    cpu_distributed_timeout_seconds= data_parallel_address= data_parallel_backend=
    data_parallel_coordinator_startup_timeout_seconds= data_parallel_rpc_port= data_parallel_size_local=
    dbo_decode_token_threshold= dbo_prefill_token_threshold= dbo_schedule= dcp_comm_backend=
    dcp_kv_cache_interleave_size= dcp_q_replicate disable_custom_all_reduce disable_nccl_for_dp_synchronization
    distributed_executor_backend= distributed_timeout_seconds= dp_sync_interval= elastic_ep_max_dp_size=
    enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter enable_eplb enable_expert_parallel
    enable_fault_tolerance enable_hc_sp enable_nccl_comm_suspend enable_prefill_hold enable_shm_tensor_arena
    engine_use_ray eplb_config= expert_placement_strategy= fault_tolerance_config= master_addr= master_port=
    pp_microbatch_min_tokens= prefill_hold_max_wait= prefill_hold_ttft_weight= renderer_num_workers=
    tokenizer_pool_size=0 tokenizer_pool_type= ubatch_size= watchdog_config= worker_use_ray
"""
_LOADING = """
    cpu_offload_params=... ignore_patterns=... max_parallel_loading_workers= model_loader_extra_config= offload_backend=
    offload_num_in_group= offload_params=... offload_prefetch_step= pt_load_map_location= release_weight_page_cache
    safetensors_load_strategy= safetensors_prefetch_block_size= safetensors_prefetch_num_threads=
    shuffle_safetensors_files sleep_mode_backend= sleep_mode_offload_cudagraph sleep_preserve_parameter_names=...
    use_tqdm_on_load
"""
_VISION = """
    disable_mm_preprocessor_cache ec_manager_config= encoder_cache_size= image_feature_size= image_input_shape=
    image_input_type= image_token_id= interleave_mm_strings mm_device_do_normalize mm_encoder_attn_backend=
    mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_every_wrap
    mm_encoder_fp8_scale_save_margin= mm_encoder_tp_mode= mm_hasher_algorithm= mm_ipc_gpu_memory_gb=
    mm_processor_cache_gb= mm_processor_cache_type= mm_processor_device= mm_shm_cache_buffer_name=
    mm_shm_cache_max_object_size_mb= mm_tensor_ipc= skip_mm_profiling video_pruning_method= video_pruning_rate=
"""
_LORA = """
    enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras fully_sharded_loras
    lora_dtype=auto lora_split_k_reduction= max_cpu_loras= max_expert_lora_rank= max_lora_cls_labels=
    specialize_active_lora
"""
_LOGS = """
    aggregate_engine_logging collect_detailed_traces=... cudagraph_metrics enable_layerwise_nvtx_tracing
    enable_mm_processor_stats fail_on_environ_validation jit_monitor_mode= jit_monitor_verbose kv_cache_metrics_sample=
    show_hidden_metrics_for_version=
"""
IGNORED = _KERNELS + _SCHEDULER + _CACHES + _PROCESSES + _LOADING + _VISION + _LORA + _LOGS

# On a CPU these are ignored: one worker has all the cores and all the memory.
REFUSED_ON_GPU = {
    "such way to split a model across GPUs. Use tensor_parallel_size, or --replicas": """
        decode_context_parallel_size=1 pipeline_parallel_size=1 prefill_context_parallel_size=1
    """,
    "data parallelism inside an engine. --replicas runs a copy on each GPU": "data_parallel_size=1",
    "such choice of GPU. Set CUDA_VISIBLE_DEVICES": "device_ids=",
    "NUMA binding. VLLM_CPU_OMP_THREADS_BIND pins the worker": "numa_bind numa_bind_cpus=... numa_bind_nodes=...",
    "such offloading. cpu_offload_gb moves experts to the CPU": "kv_offloading_size= offload_group_size=0",
}

REFUSED = {
    "engine that spans machines. --replicas runs copies on a Ray cluster": """
        data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank=
        data_parallel_start_rank= enable_elastic_ep nnodes=1 node_rank=0
    """,
    "way to share caches with other servers": """
        ec_events_config= ec_transfer_config= kv_events_config= kv_transfer_config= mm_encoder_only
    """,
    "way to replace or release the weights of a running engine": """
        checkpoint_prepare_on_startup enable_sleep_mode model_share_config= weight_transfer_config=
    """,
    "reader for that format. Leave it out to read the model's Hugging Face files": "config_format=auto|hf",
    "config or weights apart from the model's folder. hf_overrides changes config.json": """
        hf_config_path= model_weights=
    """,
    "plug-ins for vLLM's classes. model_family adds an architecture": """
        io_processor_plugin= model_class_overrides= reasoning_parser_plugin= scheduler_cls= worker_cls=auto
        worker_extension_cls=
    """,
    "such output": """
        aux_output_config= enable_return_routed_experts per_request_spec_decode_metrics=none return_sampling_mask
    """,
    "such metrics, traces or profiles": """
        custom_histogram_buckets= enable_logging_iteration_details enable_mfu_metrics kv_cache_metrics
        mm_encoder_fp8_scale_save_path= otlp_traces_endpoint= profiler_config= ray_workers_use_nsight
    """,
    "such choice of the layers or requests that an adapter applies to": """
        default_mm_loras= enable_tower_connector_lora lora_target_modules=...
    """,
    "such limit. The server has --max-waiting-requests and --max-waiting-bytes": """
        max_num_queued_reqs= max_num_queued_tokens=
    """,
    "cache size in blocks. Set kv_cache_memory_bytes": "num_gpu_blocks_override=",
    "custom logits processors": "logits_processors=... masked_token_ids=... watermark_config=",
    "custom reasoning tags. They come from the chat template": "reasoning_config=",
    "diffusion models": "diffusion_config=",
    "grace period outside the server": "shutdown_timeout=",
    "logging config. Set log_level, or set up Python's logger `outlast`": "logging_config=",
    "logprobs other than raw_logprobs": "logprobs_mode=raw_logprobs",
    "mode without a tokenizer": "skip_tokenizer_init tokens_only",
    "prompt adapters": "enable_prompt_adapter",
    "prompt embeddings": "enable_mm_embeds enable_prompt_embeds",
    "quantization by layer. quantization takes int8 and int4": "quantization_config=",
    "way to change a model's attention": "disable_sliding_window",
    "way to force the tokens of an answer": "enable_trace_replay",
}
