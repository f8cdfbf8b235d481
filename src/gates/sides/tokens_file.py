"""A baseline's tokens as a small file for a repository, to gate later commits or other machines against."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gates.checkpoint import Model
from gates.common.commands import rerun_command
from gates.common.errors import InputError
from gates.common.files import write_atomically
from gates.common.hashing import digest
from gates.common.stored_file import StoredFile
from gates.engines.devices import describe_device
from gates.engines.protocols import Generated
from gates.engines.rounding import Rounding, has_fp8_kernel, suits_fp8
from gates.sides import provenance
from gates.sides.side import Side
from gates.sides.workload import Workload

TOKENS_FILE = StoredFile(
    kind="gates baseline tokens",
    version=2,
    noun="file of baseline tokens",
    read_by="gate.baseline_tokens",
    written_by="gate.save_baseline_tokens",
    max_bytes=256 << 20,
)
_DIFFERENCES = {
    "checkpoint": "other weights",
    "baseline": "other formats in the baseline, or other rounding of its activations or cache",
    "prompts": "other prompts",
    "fp8_kernels": "other kernels for FP8 activations or an FP8 cache, which round differently",
}


def save_tokens(name: str, baseline: Side, workload: Workload, sequences: Sequence[Generated]) -> str:
    """Returns a note that says what became of the file."""
    if not all(each.finite for each in sequences):
        return f"{name} was not written, as the baseline's logits were not finite."
    head = {
        "kind": TOKENS_FILE.kind,
        "version": TOKENS_FILE.version,
        "model": baseline.model.name,
        "policy": baseline.policy.name,
        "device": describe_device(baseline.device),
        "versions": provenance.versions(),
        "conditions": _conditions(baseline, workload),
        "longest_prompt": max(map(len, workload.prompts)),
    }
    # One sequence a line, so that a diff shows which prompts changed.
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    lines = ",\n".join(f"    {json.dumps(each.tokens)}" for each in sequences)
    write_atomically(Path(name).expanduser(), f'{{\n{fields}  "tokens": [\n{lines}\n  ]\n}}\n')
    return f"The baseline's tokens were written to {name}."


def stored_prompts(name: str) -> tuple[int, int]:
    """The number of the file's prompts, and the length of the longest, or 0 where it does not say."""
    stored = TOKENS_FILE.read(name)
    if not isinstance(stored.get("tokens"), list) or type(stored.get("longest_prompt", 0)) is not int:
        raise TOKENS_FILE.damaged(name)
    return len(stored["tokens"]), stored.get("longest_prompt", 0)


def load_tokens(
    name: str, baseline: Side, workload: Workload, arguments: Sequence[str]
) -> tuple[list[Generated], str]:
    """The sequences and a note on them. Raises `InputError` unless they answer this very workload."""
    stored = TOKENS_FILE.read(name)
    if not isinstance(stored.get("conditions"), dict) or not isinstance(stored.get("tokens"), list):
        raise TOKENS_FILE.damaged(name)
    if difference := next(_differences(stored, baseline, workload), None):
        again = rerun_command(arguments, ["gate.baseline_tokens=null", f"gate.save_baseline_tokens={name}"])
        raise InputError(
            f"gate.baseline_tokens={name} was written with {difference}. If this run's settings are the "
            f"ones that you want, save it again: {again}"
        )
    sequences, vocab_size = stored["tokens"], baseline.model.vocab_size
    whole = all(_is_whole(each, workload, vocab_size) for each in sequences)
    if not whole or len(sequences) != len(workload.prompts):
        raise InputError(
            f"gate.baseline_tokens={name} is damaged: it does not hold one whole sequence for each prompt. "
            "Restore it, or write it again with gate.save_baseline_tokens."
        )
    note = f"The baseline's tokens come from {name}, written on {stored.get('device')}."
    return [Generated(tokens) for tokens in sequences], note


def _conditions(baseline: Side, workload: Workload) -> dict[str, Any]:
    """What must be the same for the tokens to mean the same. The code, machine and batch size may differ."""
    return {
        "checkpoint": baseline.arithmetic.weights,
        "baseline": baseline.arithmetic.definition(),
        "prompts": digest(workload.prompts),
        "generation.max_new_tokens": workload.settings.max_new_tokens,
        "generation.stop_at_eos": workload.settings.stop_at_eos,
        "fp8_kernels": _uses_fp8_kernels(baseline) or None,
    }


def _uses_fp8_kernels(side: Side) -> bool:
    """Whether FP8 inputs or an fp8 cache go through the GPU's kernels for them, which have their own bits."""
    if side.backend.name != "gates" or side.device.type != "cuda":
        return False
    rounding = Rounding(side.policy, side.model.quant_config)
    inputs = side.arithmetic.inputs.items() if has_fp8_kernel(side.policy, side.device) else ()
    products = (suits_fp8(rounding.site_formats(*use), schemes, len(schemes)) for use, schemes in inputs)
    return bool(side.arithmetic.caches) or any(products)


def _differences(stored: dict[str, Any], baseline: Side, workload: Workload) -> Iterator[str]:
    for condition, value in _conditions(baseline, workload).items():
        if (written := stored["conditions"].get(condition)) != value:
            yield _DIFFERENCES.get(condition, f"{condition}={json.dumps(written)}")
    if stored["version"] == 1:
        yield from _unstated_in_version_1(baseline.model)


def _unstated_in_version_1(model: Model) -> Iterator[str]:
    """How the tokens of such a file were generated otherwise than today, though its conditions match."""
    if (serving := model.serving()) is None or not serving.gguf:
        return
    if model.end_tokens != serving.declared_ends:
        yield f"the end tokens {sorted(serving.declared_ends)}, not llama.cpp's {sorted(model.end_tokens)}"
    if any(each.format in ("gguf_q8_0", "gguf_q4_0") for each in model.quant_config.matrices.values()):
        yield "Q8_0 or Q4_0 weights that were rounded to bf16"


def _is_whole(tokens: object, workload: Workload, vocab_size: int) -> bool:
    """Whether generation could have given this sequence."""
    settings = workload.settings
    if not isinstance(tokens, list) or not 0 < len(tokens) <= settings.max_new_tokens:
        return False
    if not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        return False
    ended = settings.stop_at_eos and tokens[-1] in workload.end_tokens
    return ended or len(tokens) == settings.max_new_tokens
