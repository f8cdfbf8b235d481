"""Results of every kind, written out by hand, with `text` planted wherever a result holds free text."""

from gates.results.result import error_result
from gates.results.trace import LAYER_OPS

HOSTILE = (
    "=cmd|' /C calc'!A0;@SUM(1) <script>alert(1)</script><img src=x onerror=alert(1)> ]]> &amp; [bold red]"
    "[/] :smile: `a``b` **c** _d_ [e](http://example.com) www.example.com $x$ ${oc.env:HOME} {{7*7}} a\\|b"
    "\x1b]0;title\x07\x1b[2J\x9b\x00\r\n# head\n\ud800 \uffff \u202e 长江"
)
BATCH = "On both sides, a row's logits are bit-identical alone and in a batch."


def divergence(prompt, text):
    return {
        "prompt": prompt,
        "step": 100 + prompt % 28,
        "reason": "token",
        "baseline_token": 260,
        "candidate_token": 253,
        "baseline_text": f" the{text}",
        "candidate_text": f" a{text}",
        "context": f"Bread goes stale as its starch sets again, and cold speeds up{text}",
        "margin": 0.0123,
        "candidate_margin": 0.004,
        "kind": "near_tie",
    }


def prompt_result(index, diverged, text):
    shared = f"Cold speeds up{text}"
    return {
        "prompt_tokens": [1, 5, index],
        "baseline_tokens": [7, 260, 9],
        "candidate_tokens": [7, 253, 4] if diverged else [7, 260, 9],
        "text": f"Why does bread go stale?{text}",
        "shared_text": shared,
        "baseline_text": f"{shared} the{text} process.",
        "candidate_text": f"{shared} a{text} change." if diverged else f"{shared} the{text} process.",
        "divergence": divergence(index, text) if diverged else None,
    }


def side(policy, text):
    placement = {
        "role": "gate_up",
        "layers": [0, 1, 2, 5],
        "requested": "bf16",
        "format": "bf16",
        "kernel": "invariant",
        "dequantized": False,
        "note": text or None,
    }
    return {
        "policy": policy,
        "checkpoint": f"org/model{text}",
        "fingerprint": "ab" * 32,
        "device": "cuda:0",
        "device_name": "NVIDIA H100 80GB HBM3",
        "dequantized": False,
        "placements": [placement | {"phase": phase} for phase in ("prefill", "decode")],
    }


def throughput(speedup):
    timings = [
        {
            "side": name,
            "phase": phase,
            "batch": batch,
            "context": 256,
            "repeats": 5,
            "tokens_per_second": 12345.0 * batch * (speedup if name == "candidate" else 1),
            "spread": 0.02,
            "speedup": speedup if name == "candidate" else None,
            "bandwidth_share": 0.85 if phase == "decode" else None,
        }
        for phase in ("prefill", "decode")
        for batch in (1, 16)
        for name in ("baseline", "candidate")
    ]

    def memory(held):
        return {
            "weight_bytes_held": held,
            "weight_bytes_read": held,
            "peak_bytes": held,
            "peak_measured": True,
        }

    return {
        "passed": True,
        "decides": False,
        "summary": f"decode at batch 1 is {speedup:.2f}× the baseline",
        "timings": timings,
        "speedup": speedup,
        "baseline": memory(2**28),
        "candidate": memory(3 * 2**26),
        "min_speedup": None,
        "max_memory_bytes": None,
        "notes": [],
    }


def quality(decides, mean_kl, text):
    figures = [
        ("top1_agreement", "top-1 agreement", 0.9912, "min", 0.97),
        ("top10_overlap", "top-10 overlap", 0.9875, "min", 0.95),
        ("relative_l2", "relative L2", 0.0112, "max", 0.03),
        ("max_abs_error", "largest absolute error", 0.71, "max", 2.5),
        ("mean_kl", "mean KL", mean_kl, "max", 0.003),
    ]
    metrics = [
        {
            "name": name,
            "label": label,
            "value": value,
            "interval": None if name == "max_abs_error" else [value * 0.995, value * 1.005],
            "bound": bound,
            "limit": limit,
            "passed": value >= limit if bound == "min" else value <= limit,
        }
        for name, label, value, bound, limit in figures
    ]
    steps = [divergence(index, text) | {"kl": mean_kl * (9 - index)} for index in range(5)]
    return {
        "passed": all(metric["passed"] for metric in metrics),
        "decides": decides,
        "summary": f"mean KL {mean_kl:.1e}, top-1 agreement 99.1%",
        "steps": 8192,
        "not_finite_steps": 0,
        "bit_identical": mean_kl == 0,
        **{metric["name"]: metric["value"] for metric in metrics},
        "median_kl": mean_kl / 2,
        "p99_kl": mean_kl * 5,
        "max_kl": mean_kl * 9,
        "mean_probability_change": -0.0001,
        "rms_probability_change": 0.006,
        "metrics": metrics,
        "kl_by_step": [0.0, None, *(mean_kl * (1 + step % 5) / 3 for step in range(126))],
        "worst_steps": steps,
        "flips": steps,
    }


def common(mode, verdict, summary, policy, text):
    return {
        "schema_version": 1,
        "mode": mode,
        "verdict": verdict,
        "summary": summary + text,
        "gates": {},
        "prompts": [],
        "notes": [text] if text else [],
        "config": {"expect": "promote", "gate": {"name": "strict"}, "trace": {"keep_going": True}},
        "model": {"name": f"HuggingFaceTB/SmolLM2-135M-Instruct{text}", "engine": "gates", "random": False},
        "baseline": side("bf16", text),
        "candidate": side(text + policy, text),
        "device": "NVIDIA H100 80GB HBM3",
        "control": False,
        "tokens_compared": 6543,
        "versions": {"gates": "0.1.0", "torch": "2.11.0"},
        "seconds": 12.5,
    }


def gate_result(diverged=0, prompts=64, gate="strict", policy="fp8_int4", mean_kl=3e-4, speedup=1.1, text=""):
    measured = quality(gate == "quality", mean_kl, text)
    passed = measured["passed"] if gate == "quality" else not diverged
    summary = f"{diverged} of {prompts} prompts diverge" if diverged else f"all {prompts} prompts match"
    result = common("gate", "promote" if passed else "reject", summary, policy, text)
    result["prompts"] = [prompt_result(index, index < diverged, text) for index in range(prompts)]
    result["gates"] = {
        "tokens": {
            "passed": not diverged,
            "decides": gate == "strict",
            "summary": summary + text,
            "first_divergence": divergence(0, text) if diverged else None,
            "compared": 6543,
            "matching_prompts": prompts - diverged,
        },
        "batch": {"passed": True, "decides": True, "summary": BATCH, "bit_identical": True},
        "quality": measured,
        "throughput": throughput(speedup),
    }
    if diverged:
        command = f"python -m gates policy={policy}{text}"
        result["explanation"] = {
            "kind": "near_tie",
            "sentence": "This looks like a near-tie: the widest margin among 64 flips is 0.0314, within 0.1 "
            f"(gate.tie_margin, a rule of thumb: no noise floor was measured).{text}",
            "tie_margin": 0.05,
            "measured": False,
            "next_steps": [
                {"purpose": "Measure the damage", "command": f"{command} gate=quality"},
                {"purpose": "Measure the noise floor", "command": f"{command} gate.noise_floor=true"},
                {
                    "purpose": "Find the layer",
                    "command": f"{command} mode=trace trace.prompt=0 trace.step=100",
                },
            ],
        }
    return result


def trace_result(aligned=False, text=""):
    def errors(layer):
        return 0.0 if layer < 2 else 0.001 if aligned else 0.2 * layer

    places = [("embedding", None), *((op, layer) for layer in range(4) for op in LAYER_OPS)]
    by_layer = [
        {"op": op, "layer": layer, "relative_l2": errors(layer or 0), "passed": errors(layer or 0) < 0.05}
        for op, layer in places
    ]
    tensor = {"shape": [9, 64], "sum": 12.5, "rms": 0.75, "checksum": "00ff00ff00ff00ff"}
    measures = {"step": 0, "position": 3, "cosine": 0.91, "max_abs_error": 2.0, "mean_abs_error": 0.1}
    sides = {"reference": tensor, "candidate": tensor | {"checksum": "1234123412341234"}}
    scores = {"token": 260, "text": f" the{text}", "reference": 17.25, "candidate": 16.5, "residual": -0.125}
    timings = [{"op": op, "count": 120, "mean_us": 41.5, "share": 1 / 9} for op in LAYER_OPS]
    place = {"op": "attn_norm", "layer": 2, "step": 0}
    failure = place | {"kind": "limit", "position": 3, "message": "attn_norm in layer 2 is past its limit"}
    summary = "no breakpoint is past its limit" if aligned else failure["message"]
    result = common("trace", "promote" if aligned else "reject", summary, "block_fp8", text)
    result["trace"] = {
        "aligned": aligned,
        "summary": summary,
        "reference": {"name": "bf16", "device": "cpu", "timings": timings},
        "candidate": {"name": "block_fp8", "device": "cuda:0", "timings": timings[:-1]},
        "prompt": 2,
        "step": 3,
        "tokens": [1, 2, 3, 4, 5],
        "limits": {"max_relative_l2": 0.05},
        "isolated": False,
        "compared": 148,
        "first_difference": place
        | {"position": 0, "column": 7, "differing_elements": 500, "elements": 576}
        | {"reference_value": 1.00000012, "candidate_value": 1.0},
        "first_failure": None if aligned else failure,
        "by_layer": by_layer,
        "breakpoints": [error | measures | sides for error in by_layer],
        "logits": {
            "step": 3,
            "reference_argmax": scores,
            "candidate_argmax": scores | {"token": 253, "text": None},
            "correlation": 0.9991,
            "slope": 0.97,
            "intercept": -0.01,
            "largest_residuals": [scores | {"text": f" word{index}{text}"} for index in range(10)],
        },
        "causes": [place | {"kind": "norm_epsilon", "sentence": f"The norm's epsilon differs.{text}"}],
        "notes": [],
    }
    return result


def failed_result(kind="input", text=""):
    return error_result({"kind": kind, "message": f"{text}The shard is truncated.", "traceback": text})
