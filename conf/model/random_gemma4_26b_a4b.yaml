# The shape of Gemma 4 26B-A4B with seeded random weights, declared as NVIDIA's NVFP4 checkpoint is.
name: random_gemma4_26b_a4b
random:
  model_type: gemma4_text
  vocab_size: 262144
  hidden_size: 2816
  intermediate_size: 2112
  num_hidden_layers: 30  # every sixth is a full layer
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 256
  sliding_window: 1024
  num_global_key_value_heads: 2
  global_head_dim: 512
  attention_k_eq_v: true
  enable_moe_block: true
  num_experts: 128
  top_k_experts: 8
  moe_intermediate_size: 704
  hidden_size_per_layer_input: 0
  final_logit_softcapping: 30.0
  max_position_embeddings: 262144
  rms_norm_eps: 1.0e-6
  tie_word_embeddings: true
  rope_parameters:
    sliding_attention: {rope_type: default, rope_theta: 10000.0}
    full_attention: {rope_type: proportional, rope_theta: 1000000.0, partial_rotary_factor: 0.25}
  quantization_config:
    quant_method: modelopt
    quant_algo: NVFP4
    kv_cache_quant_algo: FP8
