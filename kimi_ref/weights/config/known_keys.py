"""The keys of each maker's quantisation config that are read, or that leave the decoding alone.

The latter say how the weights were found, who wrote them, or which modules were quantised, and the
tensors show that. Any other key might give the same bytes another meaning.
"""

_EVERYWHERE = """
    quant_method version producer provider meta ignore ignored_layers exclude exclude_modules
    modules_to_not_convert modules_to_convert packed_modules_mapping dequantize
    kv_cache_scheme kv_cache_quant_algo moe_quant_algo moe_quant_format expert_dtype
"""
_GPTQMODEL = """
    method format checkpoint_format bits group_size desc_act sym dynamic lm_head pack_dtype
"""
# GPTQModel's, then those of AutoGPTQ, transformers and AutoRound.
_INTEGERS = f"""{_GPTQMODEL} activation
    damp_percent damp_auto_increment static_groups true_sequential mse act_group_aware
    model_name_or_path model_file_base_name is_marlin_format
    tokenizer dataset backend model_seqlen batch_size pad_token_id max_input_length use_cuda_fp16
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    cache_block_outputs use_exllama disable_exllama exllama_config
    autoround_version data_type iters lr minmax_lr nsamples seqlen amp scale_dtype
    enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning gradient_accumulate_steps
    low_gpu_mem_usage to_quant_block_names
"""
_BY_PLACE = {
    "fp8": f"""{_GPTQMODEL} fmt activation_scheme weight_block_size scale_fmt
        weight_scale_method weight_scale_semantics""",
    "gptq": _INTEGERS,
    "awq": f"{_INTEGERS} zero_point do_fuse fuse_max_seq_len modules_to_fuse",
    "modelopt": "quant_algo quantized_layers config_groups group_size has_zero_point",
    "compressed-tensors": """
        config_groups format quantization_status global_compression_ratio sparsity_config
        transform_config run_compressed use_optimized_inference""",
    "compressed-tensors' group": "targets format weights input_activations output_activations",
    "compressed-tensors' weights": """
        num_bits type symmetric strategy group_size block_structure actorder dynamic
        scale_dtype zp_dtype observer observer_kwargs""",
    "quark": """
        global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config
        kv_cache_post_rope softmax_quant_spec algo_config quant_mode export""",
    "quark's layer": "weight bias input_tensors output_tensors target_device",
    "quark's weight": """
        dtype qscheme ch_axis group_size block_size symmetric is_dynamic round_method scale_type
        zero_point_type scale_format scale_calculation_mode mx_element_dtype observer_cls
        is_scale_quant enable_buffer_reuse max_input_numel""",
}
KNOWN_KEYS = {place: {*keys.split(), *_EVERYWHERE.split()} for place, keys in _BY_PLACE.items()}
