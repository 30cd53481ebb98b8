"""Where each flag stands in `--help`. A command shows the ones that it has, in this order."""

_SIZE = "max_model_len quantization device tensor_parallel_size"

# A command's common flags come first, and are all that `-h` shows.
COMMON = {
    "serve": f"host port api_key served_model_name {_SIZE} gpu_memory_utilization state_dir config",
    "chat": "url api_key system_prompt temperature max_tokens seed history max_model_len quantization device",
    "batch": """
        output_file model prompt_column system_prompt max_tokens temperature structured_outputs retry_errors overwrite
        quantization
    """,
    "run-batch": "input_file output_file model served_model_name retry_errors overwrite quantization",
    "pull": "revision download_dir hf_token draft_model config",
    "doctor": f"{_SIZE} kv_cache_dtype gpu_memory_utilization",
}

HEADINGS = {
    "Input and output": """
        input_file output_file input_format encoding quoted_cells sheet prompt_column ignore_columns raw_prompts
        system_prompt progress
    """,
    "Sampling": """
        max_tokens min_tokens temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty n stop
        ignore_eos truncate_prompt_tokens structured_outputs row_sampling seed generation_config
        override_generation_config max_logprobs structured_outputs_config
    """,
    "Finding the model": """
        model served_model_name revision download_dir hf_token tokenizer tokenizer_revision trust_remote_code
        code_revision
    """,
    "Hardware": """
        device num_threads tensor_parallel_size n_cpu_moe replicas ray_address backend dtype instruction_set
        enforce_eager
    """,
    "Memory": """
        quantization max_model_len gpu_memory_utilization kv_cache_memory_bytes kv_cache_dtype memory_budget_bytes
    """,
    "Speed": """
        max_num_seqs max_num_batched_tokens enable_prefix_caching speculation draft_model speculative_config
        scheduling_policy
    """,
    "Restarts and stored data": """
        state_dir disk_cache_bytes max_stored_bytes retention_days stall_timeout shutdown_timeout
    """,
    "Network and access": """
        host port uds root_path api_key allowed_hosts allowed_origins allowed_methods allowed_headers allow_credentials
    """,
    "HTTPS": "ssl_certfile ssl_keyfile ssl_ca_certs ssl_cert_reqs ssl_ciphers",
    "Limits on requests": """
        max_waiting_requests max_waiting_bytes max_body_bytes h11_max_incomplete_event_size max_load_wait
    """,
    "Chat templates, reasoning and tools": """
        chat_template default_chat_template_kwargs chat_template_content_format trust_request_chat_template
        reasoning_parser tool_call_parser enable_auto_tool_choice
    """,
    "Images": """
        language_model_only limit_mm_per_prompt mm_processor_kwargs trust_request_mm_kwargs allowed_local_media_path
        allowed_media_domains allow_private_media_urls
    """,
    "Embeddings and scores": "runner convert pooler_config dimensions prompt_name",
    "LoRA adapters": "enable_lora lora_modules max_loras max_lora_rank",
    "Routes and responses": """
        disable_page disable_fastapi_docs enable_tokenizer_info_endpoint enable_request_id_headers
        enable_prompt_tokens_details return_tokens_as_token_ids response_role
    """,
    "Changing how the model loads": "load_format model_impl model_family hf_overrides",
    "Logs": """
        log_level disable_log_stats enable_log_requests max_log_len uvicorn_log_level disable_uvicorn_access_log
        disable_access_log_for_endpoints
    """,
    "The command line": "config short_help help",
    "vLLM's other spellings": "cpu_offload_gb rope_scaling rope_theta max_num_queued_reqs disable_log_requests",
}
