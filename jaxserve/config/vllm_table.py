"""What becomes of each option that vLLM has, or had, and jaxserve does not declare. A declared option always wins.

A row lists options as `switch`, `option=` if it takes a value, or `option+` if it takes several. In a refusing row,
`option=a|b` lets those values pass, and `option=@other` a value equal to another option's. `option.key` is one key
of an option that takes JSON. docs/reference/vllm-flags.md shows these tables, and a test holds it to them.
"""

from collections.abc import Mapping

IGNORED = {
    "Every program is compiled ahead of time, by XLA.": """
        compilation_config= optimization_level= performance_mode= max_seq_len_to_capture=
        cuda_graph_sizes+ cudagraph_capture_sizes+ max_cudagraph_capture_size= jit_monitor_mode= jit_monitor_verbose""",
    "No checkpoint's code is ever run.": "trust_remote_code code_revision= model_impl=",
    "jaxserve starts its own processes, without Ray. For several hosts, see --nnodes.": """
        distributed_executor_backend= worker_use_ray ray_workers_use_nsight data_parallel_backend=
        distributed_timeout_seconds= cpu_distributed_timeout_seconds= all2all_timeout_seconds=
        numa_bind numa_bind_nodes+ numa_bind_cpus+""",
    "Host 0 alone serves HTTP, from one process, for every replica.": """
        headless_client_handshake_address= api_server_count= disable_frontend_multiprocessing
        renderer_num_workers= tokenizer_pool_size= tokenizer_pool_type= tokenizer_pool_extra_config=
        data_parallel_rpc_port= data_parallel_coordinator_startup_timeout_seconds= data_parallel_supervisor_port=
        dp_sync_interval= dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        dp_supervisor_probe_failure_threshold= disable_nccl_for_dp_synchronization""",
    "The checkpoint's config.json, tokenizer and safetensors are read in Hugging Face's format.": """
        tokenizer_mode= config_format= safetensors_load_strategy= safetensors_prefetch_num_threads=
        safetensors_prefetch_block_size= shuffle_safetensors_files model_loader_extra_config= ignore_patterns+
        pt_load_map_location= max_parallel_loading_workers= use_tqdm_on_load allow_deprecated_quantization
        release_weight_page_cache""",
    "Pictures are read and cached in one way, and sound and video are not read. See --mm-processor-kwargs.": """
        media_io_kwargs= mm_encoder_fp8_scale_save_every_wrap
        mm_processor_cache_gb= mm_processor_cache_type= mm_processor_device= mm_hasher_algorithm=
        disable_mm_preprocessor_cache mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name= mm_tensor_ipc=
        mm_ipc_gpu_memory_gb= mm_device_do_normalize mm_tensor_refs_config= mm_encoder_tp_mode= mm_encoder_attn_backend=
        mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=
        mm_encoder_fp8_scale_save_margin= enable_multimodal_encoder_data_parallel enable_mm_embeds interleave_mm_strings
        skip_mm_profiling video_pruning_rate= video_pruning_method= disable_chunked_mm_input encoder_cache_size=
        enable_shm_tensor_arena trust_request_mm_kwargs default_mm_loras= enable_tower_connector_lora""",
    "The kernels are jaxserve's own. See --attention-backend and --matmul-backend.": """
        attention_config= kernel_config= moe_backend= linear_backend= ir_op_priority= enable_flashinfer_autotune
        monokernel disable_cascade_attn override_attention_dtype= enable_bf16x3_router_gemm use_fp64_gumbel
        sparse_indexer_topk_backend= gdn_prefill_backend= kda_prefill_backend= kda_decode_backend= mamba_backend=
        mamba_prefill_backend= mamba_ssu_algorithm= use_replayssm replayssm_buffer_len= enable_flash_late_interaction
        pooler_config.enable_flash_late_interaction
        speculative_disable_mqa_scorer additional_config= override_neuron_config= engram_config=""",
    "The layout over devices follows from --tensor-parallel-size and --enable-expert-parallel alone.": """
        disable_custom_all_reduce all2all_backend= enable_eplb eplb_config= eplb_window_size= eplb_step_interval=
        eplb_log_balancedness num_redundant_experts= expert_placement_strategy= enable_ep_weight_filter enable_dbo
        dbo_schedule= dbo_decode_token_threshold= dbo_prefill_token_threshold= ubatch_size= enable_hc_sp
        enable_batch_sharded_sampling decode_context_parallel_size= dcp_comm_backend= dcp_q_replicate
        dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size= pp_microbatch_min_tokens= elastic_ep_max_dp_size=
        speculative_draft_tensor_parallel_size= speculative_config.draft_tensor_parallel_size=""",
    "Prompts are always computed in chunks. See --max-num-batched-tokens.": """
        enable_chunked_prefill max_num_partial_prefills= max_long_partial_prefills=
        long_prefill_token_threshold= long_prefill_token_threshold_adaptive max_num_scheduled_tokens=
        max_num_active_seqs= num_scheduler_steps= scheduler_delay_factor= scheduler_reserve_full_isl
        prefill_schedule_interval= cache_aware_admission_window= cache_aware_admission_threshold=
        async_scheduling_depth= disable_async_output_proc num_lookahead_slots= enable_prefill_hold
        prefill_hold_max_wait= prefill_hold_ttft_weight=""",
    "The pool manages its pages in one way. See --kv-cache-memory-bytes and --swap-space.": """
        preemption_mode= watermark= use_v2_block_manager disable_hybrid_kv_cache_manager enable_extensible_kv_cache
        prefix_caching_hash_algo= prefix_cache_retention_interval= prefix_match_unit= kv_sharing_fast_prefill
        swa_bounded_replay kv_offloading_backend= max_num_inflight_kv_loads= max_async_kv_loads_per_step=""",
    "Recurrent state is kept in float32, and the prefix cache keeps snapshots of it.": """
        mamba_cache_dtype= mamba_ssm_cache_dtype= mamba_cache_mode= mamba_block_size= mamba_cache_philox_rounds=
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint""",
    "The weights stay on the devices. `jaxserve plan` says whether they fit.": """
        cpu_offload_gb= cpu_offload_params+ offload_backend= offload_group_size= offload_num_in_group=
        offload_prefetch_step= offload_params+""",
    "`LLM.sleep` needs no setting up, and the server has no route for it.": """
        enable_sleep_mode sleep_mode_backend= sleep_mode_offload_cudagraph sleep_preserve_parameter_names+
        enable_cumem_allocator enable_nccl_comm_suspend checkpoint_prepare_on_startup""",
    "Adapters are sized by --max-loras and --max-lora-rank alone.": """
        max_cpu_loras= lora_dtype= fully_sharded_loras lora_extra_vocab_size= lora_split_k_reduction=
        specialize_active_lora max_expert_lora_rank= max_lora_cls_labels= enable_lora_embedding_modules
        enable_mixed_moe_lora_format enable_moe_shared_loras enable_lora_bias max_prompt_adapters=
        max_prompt_adapter_token=""",
    "The scheduler decides when to draft, and drafts never change the output's distribution.": """
        speculative_disable_by_batch_size= speculative_max_model_len= disable_logprobs_during_spec_decoding=
        typical_acceptance_sampler_posterior_threshold= typical_acceptance_sampler_posterior_alpha=
        speculative_config.disable_by_batch_size= speculative_config.max_model_len= speculative_config.enforce_eager
        speculative_config.disable_padded_drafter_batch speculative_config.moe_backend=""",
    "Grammars always run on llguidance.": """
        guided_decoding_backend= guided_decoding_disable_fallback structured_outputs_config.backend=
        structured_outputs_config.disable_fallback""",
    "This is always on.": """
        enable_reasoning enable_prompt_tokens_details exclude_tools_when_tool_choice_none enable_fault_tolerance""",
    "Recovery needs no setting up. See --step-timeout.": "fault_tolerance_config= watchdog_config=",
    "A stream sends each token as it comes, and keeps itself alive.": """
        stream_interval= multi_step_stream_outputs= sse_keep_alive_interval=""",
    "Parameters are logged only with --enable-log-requests, and an output once, whole, with --enable-log-outputs.": """
        disable_log_requests enable_log_deltas""",
    "The access log names each error's code, and a traceback is logged for any unexpected one.": "log_error_stack",
    "The log's content is fixed. In Python, configure the logger named jaxserve.": """
        log_level= logging_config= log_config_file= aggregate_engine_logging enable_logging_iteration_details
        fail_on_environ_validation""",
    "/metrics always has the same metrics. For a trace of each step, see --profile-dir.": """
        show_hidden_metrics_for_version= kv_cache_metrics kv_cache_metrics_sample= cudagraph_metrics enable_mfu_metrics
        custom_histogram_buckets= enable_server_load_tracking collect_detailed_traces+ enable_layerwise_nvtx_tracing
        profiler_config=""",
    "The server has no such route or setting.": """
        disable_fastapi_docs enable_offline_docs enable_scale_out fingerprint_mode=
        fingerprint_value= cohere_is_reasoning_model cohere_format= anthropic_disabled_thinking_effort=
        trust_request_chat_template logits_processor_pattern= endpoint_plugin_stop_timeout=""",
    "The server's limits are fixed, but for --max-queued-requests.": """
        h11_max_incomplete_event_size= h11_max_header_count= max_num_queued_tokens= max_tokenize_tokens=""",
    "Only `jaxserve serve` has a use for it.": """
        served_model_name+ reasoning_parser= otlp_traces_endpoint= shutdown_timeout= max_queued_requests=
        enable_log_requests enable_log_outputs max_log_len= uvicorn_log_level= disable_uvicorn_access_log
        disable_access_log_for_endpoints=""",
}

REFUSED = {
    "An input gives one vector, and not one for each token.": """
        pooler_config.tok_pooling_type= pooler_config.step_tag_id= pooler_config.returned_token_ids=""",
    "An input that is too long is cut, and not pooled in chunks. Split it first.": """
        pooler_config.enable_chunked_processing pooler_config.max_embed_len=""",
    "A model is split by --tensor-parallel-size alone, over several hosts too. Multiply that instead.": """
        pipeline_parallel_size=1 prefill_context_parallel_size=1""",
    "One server runs a fixed number of replicas. For more, start several servers behind a load balancer.": """
        data_parallel_size_local=@data_parallel_size data_parallel_rank=0 data_parallel_start_rank=0
        data_parallel_address= data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
        enable_elastic_ep""",
    "Choose devices with CUDA_VISIBLE_DEVICES.": "device_ids=",
    "The hub's token comes from HF_TOKEN, or from `hf auth login`.": "hf_token=True",
    "The config and the tokenizer come from the model's revision. See --hf-overrides and --tokenizer.": """
        hf_config_path=@model tokenizer_revision=@revision""",
    "Every layer keeps the model's own window. To stay inside it, lower --max-model-len.": "disable_sliding_window",
    "Only --quantization and --kv-cache-dtype quantise, and an fp8 cache's scales are the checkpoint's.": """
        quantization_config= quantization_param_path= calculate_kv_scales kv_cache_dtype_skip_layers+
        speculative_model_quantization=""",
    "The sampler cannot be changed. A request may bring logit_bias, bad_words or a grammar.": """
        logits_processors+ masked_token_ids+ watermark_config= enable_trace_replay
        spec_decoding_acceptance_method=rejection_sampler""",
    "No plug-in or outside code is loaded.": """
        worker_cls=auto worker_extension_cls= scheduler_cls= model_class_overrides= io_processor_plugin= middleware=
        tool_parser_plugin= reasoning_parser_plugin=""",
    "Tools are run by the client, never by the server.": "tool_server=",
    "Each request sets this for itself.": """
        structured_outputs_config= guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties
        tool_strict_level= reasoning_config= reasoning_effort_map= enable_force_include_usage""",
    "A template gets each message's content as one string, and the assistant answers.": """
        chat_template_content_format=auto|string response_role=assistant""",
    "Replies cannot carry this. A request may ask for return_token_ids.": """
        return_tokens_as_token_ids enable_return_routed_experts return_sampling_mask aux_output_config=
        enable_per_request_metrics per_request_spec_decode_metrics=none""",
    "A prompt is text or token ids, with any pictures.": """
        enable_prompt_embeds mm_encoder_only diffusion_config=""",
    "An adapter is a LoRA, and is applied whole.": """
        lora_target_modules+ long_lora_scaling_factors= qlora_adapter_name_or_path= enable_prompt_adapter
        prompt_adapters+""",
    "Neither caches nor weights are exchanged with other programs.": """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_events_config= ec_manager_config=
        weight_transfer_config= model_share_config= enable_prompt_token_ids""",
    "The server speaks HTTP on a TCP port, with all its routes at the root.": """
        uds= root_path= grpc grpc_port= tokens_only""",
}

RENAMED = {
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_offloading_size": "swap_space",
    "max_num_queued_reqs": "max_queued_requests",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "speculative_model": "speculative_config.model",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "ngram_prompt_lookup_min": "speculative_config.prompt_lookup_min",
    "ngram_prompt_lookup_max": "speculative_config.prompt_lookup_max",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
    "override_pooler_config": "pooler_config",
    "task": "convert",
    "pooler_config.task": "convert",
    "pooler_config.seq_pooling_type": "pooler_config.pooling_type",
    "pooler_config.normalize": "pooler_config.use_activation",
    "pooler_config.activation": "pooler_config.use_activation",
    "pooler_config.softmax": "pooler_config.use_activation",
}

# vLLM's values of a declared option, in lower case, and ours for each.
SYNONYMS: dict[str, Mapping[str, str | int | None]] = {
    "max_model_len": {"auto": -1},
    "dtype": {f"torch.{name}": name for name in ("bfloat16", "float16", "float32")},
    "quantization": {"none": None, "auto_awq": "awq", "auto_gptq": "gptq", "gpt_oss_mxfp4": "mxfp4"},
    "tool_call_parser": {"qwen3_json": "hermes"},
    "reasoning_parser": {"": None},
    "convert": {"generate": "none", "embedding": "embed", "score": "auto"},  # The values of vLLM's old --task.
}

# Values of a declared option that leave it at its default, and why.
IGNORED_VALUES = {
    "load_format": (
        "hf mistral fastsafetensors instanttensor runai_streamer",
        "Weights are read from safetensors in Hugging Face's format.",
    ),
    "quantization": ("moe_wna16 marlin", "A quantised checkpoint is detected, and the kernels are jaxserve's own."),
    "kv_cache_dtype": ("bfloat16 float16", "An unquantised cache has the type of --dtype."),
    "block_size": ("1 8 128 256", "A page holds 16, 32 or 64 tokens."),
    "attention_backend": (
        "flash_attn flashinfer triton_attn flex_attention torch_sdpa xformers cpu_attn",
        "The kernels are jaxserve's own.",
    ),
}

SHORT_FLAGS = {
    "-n": "nnodes",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-O": "optimization_level",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-asc": "api_server_count",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-spec-draft-tp": "speculative_draft_tensor_parallel_size",
}
