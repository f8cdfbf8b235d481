# The commands with which release 0.2 (commit 5130cc2) wrote this folder, as written/, and their exit codes.
# They stand for what users have stored: never write them again. Paths were made relative, and pages left out.
shared: model.path=model prompts.file=prompts.txt generation.max_new_tokens=4 device=cpu
runs:
  promoted:
    exit: 0
    arguments: policy=lossless gate.save_baseline_tokens=written/baseline.tokens.json hydra.run.dir=written/promoted
  rejected:
    exit: 1
    arguments: policy=nvfp4_all gate=quality gate.noise_floor=true gate.throughput.enabled=false
      hydra.run.dir=written/rejected
  exported:
    exit: 0
    arguments: policy=fp8_dynamic export.path=written/export gate.throughput.enabled=false
      hydra.run.dir=written/exported
  trace:
    exit: 1
    arguments: mode=trace policy=nvfp4_all hydra.run.dir=written/trace
  rank:
    exit: 0
    arguments: mode=rank policy=nvfp4_all hydra.run.dir=written/rank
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
# With `shared`, each of these and gate.save_baseline_tokens, it wrote NAME.tokens.json.
tokens:
  routed: model.path=routed_model baseline.weights.gate_up=block_fp8 baseline.layers.1.down=nvfp4
    policy.weights.gate_up=block_fp8 policy.layers.1.down=nvfp4
  experts: model.path=routed_model baseline.weights.expert_down=int8 policy.weights.expert_down=int8
  rounded: model.path=rounded_model
  dynamic: baseline=fp8_dynamic baseline.kv_cache=fp8 policy=fp8_dynamic policy.kv_cache=fp8
# With these, and policy.server.url and policy.server.record, it wrote served/ and recording.json, of a stand-in for
# vLLM that ran `model`. The prompts are those of its release gate by default, the suite `large`.
release: model.path=model gate=release generation.max_new_tokens=2 device=cpu gate.throughput.enabled=false
