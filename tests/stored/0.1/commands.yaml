# The commands with which release 0.1 (commit 1c263c2) wrote this folder, as written/, and their exit codes.
# They stand for what users have stored: never write them again. Paths were made relative, and pages left out.
# On these prompts the best logit leads by 0.3 or more at every step, so another CPU gives the same tokens.
shared: model.path=model prompts.file=prompts.txt generation.max_new_tokens=4 device=cpu
runs:
  promoted:
    exit: 0
    arguments: policy=lossless gate.save_baseline_tokens=written/baseline.tokens.json gate.top_k.k=2
      gate.prefill.enabled=true hydra.run.dir=written/promoted
  rejected:
    exit: 1
    arguments: policy=nvfp4_all gate=quality gate.noise_floor=true gate.throughput.enabled=false
      hydra.run.dir=written/rejected
  trace:
    exit: 1
    arguments: mode=trace policy=nvfp4_all hydra.run.dir=written/trace
  search:
    exit: 0
    arguments: mode=search gate=quality search.formats=[lossless12,nvfp4] gate.throughput.enabled=false
      hydra.run.dir=written/search
  error:
    exit: 2
    arguments: policy.layers.7.down=row_fp8 hydra.run.dir=written/error
  sweep:
    exit: 1
    arguments: -m policy=lossless,nvfp4_all gate.throughput.enabled=false hydra.sweep.dir=written/sweep
# With these, model.engine=transformers and gate.save_baseline_tokens, it wrote routed.tokens.json. Layer 0 of
# routed_model is dense, and layer 1 has experts. The best logit leads by 0.04 or more.
routed: model.path=routed_model prompts.file=prompts.txt generation.max_new_tokens=4 device=cpu
  baseline.weights.gate_up=block_fp8 baseline.layers.1.down=nvfp4
  policy.weights.gate_up=block_fp8 policy.layers.1.down=nvfp4
# With `shared`, prompts.column=instruction and a file of this record, it wrote instruction.tokens.json.
# It left the input out.
instruction: {"instruction": "Translate.", "input": "Hello"}
