# The shape of Qwen3-30B-A3B with seeded random weights: no download, and no tokenizer.
name: random_qwen3_30b_a3b
random:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-6
  tie_word_embeddings: false
  rope_parameters:
    rope_type: default
    rope_theta: 1000000.0
