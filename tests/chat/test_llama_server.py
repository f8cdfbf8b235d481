"""The chat check on real llama-servers, with a tiny model so that they cost little."""

import re
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file
from support.gguf_writer import write_gguf
from support.llama_server import serving
from support.planted import run_gate
from support.tiny import EOS, write_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server"),
]

DRAFTING = "--spec-type ngram-simple --spec-ngram-simple-size-n 1 --spec-ngram-simple-size-m 3"
WILD = "--temp 2 --top-k 0 --repeat-penalty 1.8 --typical 0.5 --dynatemp-range 1 -n 16"


def write_ascii_model(folder):
    """llama-server refuses to return invalid UTF-8, so a constant channel holds the other tokens down."""
    write_checkpoint(folder, num_hidden_layers=1)
    tokenizer, weights = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_file(folder / "model.safetensors"),
    )
    banned = [token for token in range(301) if not re.fullmatch("[ -;=-~]+", tokenizer.decode([token]))]
    weights["model.embed_tokens.weight"][:, 0], weights["model.norm.weight"][0] = 1, 1
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"][0] = 0
    weights["lm_head.weight"][:, 0] = 0
    weights["lm_head.weight"][[token for token in banned if token != EOS], 0] = -200
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
def test_a_twin_is_promoted_and_wrong_flags_are_rejected_for_their_cause(tmp_path):
    folder = write_ascii_model(tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", "F32")

    def gate(options, **overrides):
        with serving(file, options) as url:
            sides = {"baseline__server__url": baseline, "policy__server__url": url}
            waits = {f"{side}__server__connect_seconds": 60 for side in ("baseline", "policy")}
            chat = {"gate__chat__enabled": True, "gate__chat__answers": 4, "prompts__chat": True}
            result = run_gate(folder, **sides, **waits, **chat, **overrides)
        found = {each["name"]: each["summary"] for each in result["gates"]["chat"]["differences"]}
        assert result["verdict"] == ("reject" if found else "promote"), result["summary"]
        return found, result

    with serving(file) as baseline:
        timed = {"gate__throughput__enabled": True, "gate__throughput__repeats": 1}
        twin, result = gate(DRAFTING, **timed, generation__batch_size=4)
        special, _ = gate("--special")
        wild, _ = gate(WILD)
    assert twin == {}
    assert {each["side"] for each in result["gates"]["throughput"]["timings"] if "acceptance" in each} == {
        "candidate"
    }
    assert "prints the end token `<|end|>`" in special["added_text"]
    assert wild.keys() == {"sampling_defaults", "penalties", "default_length"}
    assert "temperature=2" in wild["sampling_defaults"]
    assert "dynatemp_range=1, repeat_penalty=1.8, typical_p=0.5" in wild["penalties"]
    assert "at 16 tokens" in wild["default_length"]
