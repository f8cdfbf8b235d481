"""A run with `export.path`: refuse what cannot be exported, judge, and write what was promoted."""

import dataclasses
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch

from gates.checkpoint.architecture import is_wrapper
from gates.checkpoint.files import read_json
from gates.checkpoint.safetensors.folder import FolderCheckpoint, FolderModel
from gates.checkpoint.safetensors.layouts import CODES
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.safetensors.vllm import MXFP4_INPUTS
from gates.checkpoint.spec import EMBEDDING
from gates.checkpoint.tensors import FLOATS
from gates.checkpoint.tokenizer import TOKENIZER_FILES
from gates.common.errors import InputError
from gates.common.progress import progress
from gates.engines.judged import JudgedWeights
from gates.export import advice
from gates.export.config import export_config
from gates.export.folder import drafted, remove_abandoned, require_new, write_json, write_shards
from gates.export.names import ExportNames
from gates.export.plan import Planner
from gates.export.readback import differences
from gates.export.tensors import Tensors
from gates.formats.bf16 import Bf16
from gates.results.export import RECORD_FILE, Export
from gates.results.public import public
from gates.results.result import Result
from gates.settings.policy import EXPERT_ROLES, RoleFormats
from gates.settings.side import SideSettings
from gates.sides.job import Job

_RECORDED = (
    "mode",
    "verdict",
    "summary",
    "control",
    "warnings",
    "model",
    "baseline",
    "candidate",
    "incumbent",
    "device",
    "tokens_compared",
    "fingerprints",
    "versions",
)


def run_and_export(job: Job, mode: Callable[[Job], Result]) -> Result:
    assert job.settings.export.path is not None
    path = Path(job.settings.export.path).expanduser().absolute()
    require_new(path)
    remove_abandoned(path.parent)
    source, searching = _source(job), job.settings.mode == "search"
    # A search plans its own start. Plain weights have no scales to change, and stay a control.
    planned = [] if searching else Planner(job.candidate).plan().matrices
    dense = (
        job.settings.search.formats if searching else [m.label for m in planned if m.role not in EXPERT_ROLES]
    )
    if "mxfp4" in dense and MXFP4_INPUTS["name"] not in job.settings.gate.allow:
        allowed = ",".join([*job.settings.gate.allow, MXFP4_INPUTS["name"]])
        raise InputError(
            f"{MXFP4_INPUTS['summary']} Export nvfp4 instead, or for other GPUs set 'gate.allow=[{allowed}]'."
        )
    if searching or any(matrix.scheme for matrix in planned):
        job = job.with_candidate(dataclasses.replace(job.candidate.policy, for_export=True))
    # It is the export that will be served, and its own files are checked when they are read back.
    source.serving_issues = ()
    weights = JudgedWeights(job.candidate.backend, source, job.candidate.device)

    result = mode(job)
    if result["verdict"] != "promote":
        return result | {
            "notes": [*result["notes"], f"Nothing was exported to {path}, as nothing was promoted."]
        }
    promoted = job.with_candidate(_winner(job, result)) if searching else job
    with progress("Exporting"), drafted(path) as draft:
        return _write(promoted, weights, result, draft, path)


def _source(job: Job) -> FolderCheckpoint:
    side = job.candidate
    if side.policy.remote:
        raise InputError("A server's weights cannot be exported. Remove export.path, or gate a checkpoint.")
    if not isinstance(side.model, FolderCheckpoint):
        raise InputError(
            f"An export starts from a folder of safetensors in model.engine=gates, and {side.model.name} in "
            f"model.engine={job.settings.model.engine} is not that. Give such a one, or remove export.path."
        )
    if not isinstance(table := side.model.matrix(EMBEDDING, torch.device("cpu")), Bf16):
        raise InputError(
            f"An export's embedding is bf16, and {side.model.name} has one in {table.label}. "
            "Export from the model's bf16 checkpoint, or remove export.path."
        )
    if issue := next((each for each in side.model.serving_issues if each["name"] == "fused_scales"), None):
        raise InputError(
            f"{side.model.name} cannot be exported. {issue['summary']} "
            "The nearest policy that can is policy=nvfp4_all on the model's bf16 checkpoint."
        )
    for name, entry in side.model.rest.entries.items():
        if name.rpartition(".")[2] in CODES and entry.dtype not in FLOATS:
            raise InputError(
                f"An export copies what no text runs as plain weights, and {side.model.name} has {name} "
                "quantized. Export from the model's bf16 checkpoint, or remove export.path."
            )
    return side.model


def _winner(job: Job, result: Result) -> SideSettings:
    winner = result["search"]["winner"]
    assert winner is not None
    keys = winner["policy"]
    layers = {int(layer): formats for layer, formats in keys["layers"].items()}
    weights = RoleFormats(**keys["weights"])
    return dataclasses.replace(job.candidate.policy, weights=weights, layers=layers, head=keys["head"])


def _write(job: Job, weights: JudgedWeights, result: Result, draft: Path, path: Path) -> Result:
    """Writes the files into `draft`, reads them back, and returns `result` with the export."""
    source, plan = cast(FolderCheckpoint, job.candidate.model), Planner(job.candidate).plan()
    keys = read_json(source.folder / "config.json")
    names = ExportNames(source, is_wrapper(keys))
    config = export_config(keys, plan, names)
    write_json(draft / "config.json", config)
    _copy(source.folder, draft, "generation_config.json", "*processor_config.json")
    # A candidate without a tokenizer was judged with that of `model=`.
    holder = job.model if source.tokenizer() is None and isinstance(job.model, FolderModel) else source
    _copy(holder.folder, draft, *TOKENIZER_FILES)
    tensors = Tensors(source, weights, plan, names, parse_quantization(config, str(path)))
    size = write_shards(draft, tensors)

    written = FolderCheckpoint(str(path), draft)
    if difference := next(differences(written, source, weights, plan), None):
        raise RuntimeError(
            f"The export differs from what was judged in {difference}, so it was discarded. "
            f"Check the disk, and that nothing changes {source.name} during a run."
        )
    warnings = [f"Allowed as {each['name']}: {each['summary']}" for each in written.serving_issues]
    warnings += advice.serving_warnings(source.spec, plan, tensors.wider)
    export: Export = {
        "path": str(path),
        "fingerprint": written.fingerprint(),
        "bytes": size,
        "formats": dict(Counter([each.label for each in plan.matrices] + ["bf16"] * plan.tied).most_common()),
        "serve_command": advice.serve_command(path, source.spec),
        "gate_command": advice.gate_command(job),
    }
    exported = result | {"warnings": result["warnings"] + warnings, "export": export}
    write_json(draft / RECORD_FILE, _record(exported, written))
    return exported


def _copy(source: Path, draft: Path, *patterns: str) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        copy = draft / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _record(result: Result, written: FolderCheckpoint) -> dict[str, Any]:
    """The verdict as it is stored with the weights. It may be published, so it holds no prompts."""
    record = {key: value for key, value in public(result).items() if key in _RECORDED}
    own = {"fingerprint": written.fingerprint(), "tokenizer_fingerprint": written.tokenizer_fingerprint()}
    return record | {"gate": result["config"]["gate"], "export": own}
