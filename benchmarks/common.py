"""The shapes, the policies and the output folder that the benchmarks share."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import yaml

from gates.checkpoint import open_checkpoint
from gates.engines.devices import describe_device, resolve_device
from gates.engines.native.weights import WeightStore
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy, RoleFormats

CONF = Path(__file__).parent.parent / "conf"


def read_yaml(path: Path) -> Any:
    return yaml.safe_load(path.read_text())


SHAPES: dict[str, dict[str, Any]] = {
    "135M": {  # SmolLM2
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "1B": read_yaml(CONF / "model/random_llama_1b.yaml")["random"],
    "8B": read_yaml(CONF / "model/random_llama_8b.yaml")["random"],
    "30B-A3B": read_yaml(CONF / "model/random_qwen3_30b_a3b.yaml")["random"],
}


class Case(NamedTuple):
    shape: str
    batch: int
    context: int


def shipped_policies() -> dict[str, Policy]:
    files = {path.stem: read_yaml(path) for path in sorted((CONF / "policy").glob("*.yaml"))}
    return {
        name: Policy(**keys | {"weights": RoleFormats(**keys.get("weights", {}))})
        for name, keys in files.items()
    }


def random_store(shape: str, device: torch.device) -> WeightStore:
    return WeightStore(open_checkpoint(ModelSettings(name=shape, random=SHAPES[shape])), device)


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--out", type=Path, default=Path("outputs/benchmarks"), help="folder for the results"
    )
    return arguments


def gpu() -> torch.device:
    device = resolve_device("cuda")
    print(f"{describe_device(device)}, torch {torch.__version__}")
    return device


def markdown(table: pd.DataFrame) -> str:
    rows = [list(table.columns), ["---"] * len(table.columns), *table.to_numpy().tolist()]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def save(text: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
