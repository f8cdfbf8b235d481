"""How to serve a promoted candidate: the commands, and where vLLM departs from what was judged."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.checkpoint.spec import ModelSpec
from gates.common.commands import override_key
from gates.common.text import counted
from gates.export.plan import Plan
from gates.formats.bf16 import Bf16
from gates.formats.lossless12 import Lossless12
from gates.results.export import ServeCommands
from gates.results.release import LEAST_PROMPTS, LEAST_STEPS
from gates.serving import LOSSLESS
from gates.sides.job import Job

_KEPT: tuple[str, ...] = (
    "model",
    "baseline",
    "incumbent",
    "device",
    "gate.release",
    "gate.allow",
    "generation.batch_size",
)
_KEPT += ("prompts.chat", "prompts.template_options")
_PROMPTS = ("prompts", "generation")


def plugin_commands(job: Job) -> ServeCommands | None:
    """None unless the candidate is a bf16 checkpoint, changed only by packing it without loss."""
    model, arithmetic = job.candidate.model, job.candidate.arithmetic
    if job.candidate.policy.remote or not isinstance(model, FolderCheckpoint):
        return None
    packed = set(arithmetic.formats.values()) - {Bf16.name} == {Lossless12.name}
    if not packed or not model.all_bf16 or arithmetic.caches:
        return None
    revision = job.settings.model.revision if model is job.model else None
    options = ["--quantization", LOSSLESS, *(["--revision", revision] if revision else [])]
    return {
        "serve_command": serve_command(Path(model.name).expanduser(), model.spec, *options),
        "gate_command": gate_command(job),
    }


def serve_command(path: Path, spec: ModelSpec, *options: str) -> str:
    length = ["--max-model-len", str(short)] if (short := _short_context(spec)) else []
    listening = ["--host", "127.0.0.1", "--max-logprobs", "100"]
    return shlex.join(["vllm", "serve", str(path), *options, *listening, *length])


def gate_command(job: Job) -> str:
    """It keeps this run's model, baseline and budget, and its prompts if they are enough for a verdict."""
    count = len(set(map(tuple, job.prompt_tokens)))
    enough = count >= LEAST_PROMPTS and count * job.settings.generation.max_new_tokens >= LEAST_STEPS
    names = _KEPT + _PROMPTS * enough
    keys = [(each, override_key(each)) for each in job.arguments]
    kept = [each for each, key in keys if any(f"{key}.".startswith(f"{name}.") for name in names)]
    if not any(key in ("model", "model.path") for _, key in keys):
        kept.insert(0, f"model.path={json.dumps(job.settings.model.path, ensure_ascii=False)}")
    return shlex.join(
        ["python", "-m", "gates", *kept, "policy.server.url=http://127.0.0.1:8000", "gate=release"]
    )


def serving_warnings(spec: ModelSpec, plan: Plan, wider: Sequence[str]) -> Iterator[str]:
    schemes = {matrix.scheme for matrix in plan.matrices if matrix.scheme}
    if wider:
        yield (
            f"The export keeps {counted(len(wider), 'tensor')} of its source in more bits than bf16, such as "
            f"{wider[0]}. vLLM rounds those, so gate the server."
        )
    if any(scheme.inputs == "nvfp4" for scheme in schemes):
        yield "On a GPU without FP4 units, vLLM leaves nvfp4 inputs in bf16, so gate the server."
    if any(len(set(matrix.inputs.values())) > 1 for matrix in plan.matrices):
        yield (
            "Each expert was judged with its own nvfp4 input scale. vLLM's FlashInfer kernels give all "
            "experts of a layer the largest, so gate the server."
        )
    if short := _short_context(spec):
        yield (
            f"With a --max-model-len above {short}, vLLM rotates even short prompts by longrope's long "
            "factors, which was not judged. If you raise it, gate that server."
        )


def _short_context(spec: ModelSpec) -> int | None:
    return spec.attention[0].rope.short_context
