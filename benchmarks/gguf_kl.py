"""Compares our KL for quantized GGUF files with llama-perplexity's, on the same tokens.

Needs llama-perplexity and llama-quantize on the PATH. llama.cpp scores each file twice: as it is, where
its kernels may quantize the activations too, and widened to F32, which leaves only the weights' error.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from gates.checkpoint import Checkpoint, open_checkpoint, require_same_model
from gates.compare.logits import compare_pairs
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def widen(file: Path, scratch: Path) -> Path:
    call("llama-quantize", "--allow-requantize", file, scratch / "f32.gguf", "F32")
    return scratch / "f32.gguf"


def perplexity(file: Path, logits: Path, options: argparse.Namespace, *more: object) -> str:
    sizes = ("-c", options.context, "-b", options.context, "--chunks", options.chunks)
    threads = ("-t", torch.get_num_threads())
    return call("llama-perplexity", "-m", file, "--kl-divergence-base", logits, *sizes, *threads, *more)


def llama_cpp_kl(file: Path, logits: Path, options: argparse.Namespace) -> float:
    output = perplexity(file, logits, options, "--kl-divergence")
    if not (mean := re.search(r"Mean\s+KLD:\s+(\S+)", output)):
        raise SystemExit(f"llama-perplexity printed no mean KL:\n{output[-2000:]}")
    return float(mean[1])


def scored_tokens(logits: Path, original: Checkpoint) -> tuple[list[list[int]], list[list[int]]]:
    """Each chunk's context, and the tokens that llama-perplexity predicts: those after the middle one."""
    context, _, count = np.fromfile(logits, np.int32, 3, offset=len(b"_logits_")).tolist()
    chunks = np.fromfile(logits, np.int32, count * context, offset=20).reshape(count, context)
    tokenizer = original.tokenizer()
    if tokenizer is not None and tokenizer("").input_ids == [tokenizer.bos_token_id]:
        chunks[:, 0] = tokenizer.bos_token_id
    return chunks[:, : context // 2 + 1].tolist(), chunks[:, context // 2 + 1 :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path, help="the unquantized GGUF file")
    parser.add_argument("quantized", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--chunks", type=int, default=16)
    options = parser.parse_args()
    paths = [options.original, *options.quantized]
    models = [open_checkpoint(ModelSettings(path=str(path))) for path in paths]
    for model in models[1:]:
        require_same_model(models[0], model)

    table = pd.DataFrame(index=[path.name for path in options.quantized])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        logits = scratch / "logits"
        perplexity(widen(options.original, scratch), logits, options, "-f", options.text)
        prompts, sequences = scored_tokens(logits, models[0])
        table["llama.cpp"] = [llama_cpp_kl(path, logits, options) for path in paths[1:]]
        table["llama.cpp, widened"] = [
            llama_cpp_kl(widen(path, scratch), logits, options) for path in paths[1:]
        ]

    baseline, *candidates = (
        NativeEngine(WeightStore(model, torch.device("cpu")), Policy()) for model in models
    )
    comparisons = compare_pairs([(baseline, each) for each in candidates], prompts, sequences, len(prompts))
    table["gates"] = [comparison.kl.mean() for comparison in comparisons]
    print(f"Mean KL over {len(comparisons[0])} tokens\n{table.to_string(float_format='{:.5f}'.format)}")


if __name__ == "__main__":
    main()
