"""The real llama-server on loopback, with SmolLM2-135M."""

import shutil

import pytest
import torch
from support.gguf_writer import write_gguf
from support.llama_server import serving
from support.planted import run_gate
from support.tiny import load_reference

from gates.checkpoint.opening import locate
from gates.common.errors import InputError
from gates.engines.server.backend import ServerBackend
from gates.modes.gate import checks
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.server import ServerSettings
from gates.settings.side import SideSettings

pytestmark = [
    pytest.mark.smollm2,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server"),
]

# The fewest steps that gate=release takes, from prompts that cost next to no prefill. They all run at once:
# from 32 rows on, llama.cpp multiplies with BLAS, which is 20 times as fast as conda-forge's own loops.
OPENINGS = (
    "Bread goes stale|def merge(|The tank holds|La mer est|Dear landlord,|SELECT name|To multiply 37|"
    "Die Wanderung|The lighthouse keeper|int main(|Solve for x|La tortilla|The council met|Rivers carry|"
    "Two fair dice|In 1850,|A good teacher|Photosynthesis|The moon|Glaciers form|"
    "Honey bees|import numpy|The bridge was|Il treno parte|My neighbour|UPDATE users|Half of 96|A compass|"
    "The old map|class Stack|Volcanoes erupt|O mercado|The jury found|Steel rusts|Three apples|In winter,|"
    "A sonnet has|Vaccines work|The night train|Sound travels|To boil rice,|The museum|Prime numbers|"
    "She opened|for i in|Coral reefs|The invoice|A violin|Tides rise|Chess is"
)
HOSTILE = (
    "--temp 2 --top-k 3 --repeat-penalty 1.8 --presence-penalty 2 --dry-multiplier 2 --mirostat 2 "
    "--ignore-eos --logit-bias 260-100"
)


@pytest.fixture(scope="module")
def folder(smollm2):
    return locate(ModelSettings(path=smollm2))


@pytest.fixture(scope="module")
def q8_0(folder, tmp_path_factory):
    return write_gguf(folder, tmp_path_factory.mktemp("gguf") / "smol-135M.gguf", "Q8_0", "smollm")


def gate(folder, url, **overrides):
    settings = {
        "model__engine": "transformers",
        "policy__server__url": url,
        "policy__server__connect_seconds": 120,
        "policy__server__alone_prompts": 1,
        "gate__name": "release",
        "gate__release__max_mean_kl": 0.01,
        "gate__cache_baseline": True,
        "prompts__texts": OPENINGS.split("|"),
        "generation__max_new_tokens": 20,
        "generation__batch_size": 50,
        "generation__stop_at_eos": False,
    }
    return run_gate(folder, **settings | overrides)


@pytest.mark.slow
def test_a_bf16_file_is_promoted_whatever_its_defaults_and_a_4_bit_cache_is_rejected(
    folder, q8_0, tmp_path, monkeypatch
):
    # The paths send small batches, which take minutes in BF16. tests/chat/test_llama_server.py runs them.
    monkeypatch.setattr(checks, "CHECKS", [each for each in checks.CHECKS if each.name != "paths"])
    with serving(write_gguf(folder, tmp_path / "bf16.gguf", "BF16", "smollm"), HOSTILE, slots=50) as url:
        healthy = gate(folder, url)
    assert healthy["verdict"] == "promote", healthy["summary"]
    assert healthy["candidate"]["server"]["settings"]["repeat_penalty"] == 1.8
    assert (healthy["gates"]["release"]["steps"], healthy["candidate"]["server"]["kind"]) == (
        1000,
        "llama_cpp",
    )

    with serving(q8_0, "-ctk q4_0 -ctv q4_0 -fa on", slots=50) as url:
        damaged = gate(folder, url)
    release = damaged["gates"]["release"]
    assert (damaged["verdict"], release["inconclusive"]) == ("reject", False), damaged["summary"]
    assert release["interval"][0] > 0.01
    assert damaged["gates"]["artifact"]["passed"]


@pytest.mark.slow
def test_another_template_is_named_and_two_servers_are_timed(folder, q8_0):
    short = {"prompts__limit": 1, "generation__max_new_tokens": 2, "generation__batch_size": 2}
    timed = {"gate__throughput__enabled": True, "gate__throughput__context": 4, "gate__throughput__steps": 3}
    with serving(q8_0) as before, serving(q8_0, "--chat-template chatml") as after:
        baseline = {"baseline__server__url": before, "baseline__server__connect_seconds": 120}
        result = gate(folder, after, **baseline, **short, **timed, gate__name="strict")
    assert (result["verdict"], result["gates"]["tokens"]["passed"]) == ("reject", True)
    assert [each["name"] for each in result["gates"]["artifact"]["differences"]] == ["chat_template"]
    assert len(result["gates"]["throughput"]["timings"]) == 8


@pytest.mark.slow
def test_tokens_inside_a_character_have_their_own_logprobs(folder, q8_0, served_model):
    backend, cpu = ServerBackend(), torch.device("cpu")
    model = backend.open(ModelSettings(path=str(q8_0)))
    smiles = model.tokenizer().encode("😀😀😀")
    prompts = [smiles, smiles[:-1]]  # the second one's answer starts inside a character
    with serving(q8_0) as url:
        policy = SideSettings(server=ServerSettings(url=url, connect_seconds=120))
        remote = backend.build(model, policy, cpu)
        generated = remote.generate(prompts, GenerationSettings(max_new_tokens=5), model.end_tokens)
        sequences = [each.tokens for each in generated]
        scored = remote.score_top(prompts, sequences, 2, [each.top for each in generated])
        with pytest.raises(InputError, match="another model"):
            backend.build(backend.open(ModelSettings(path=str(served_model))), policy, cpu)
    assert remote.findings.refetched
    reference = load_reference(folder)
    for prompt, each, top in zip(prompts, generated, scored, strict=True):
        expected = reference(torch.tensor([prompt + each.tokens])).logits[0, len(prompt) - 1 : -1].softmax(1)
        for found in (each.top, top):
            assert found.ids[:, 0].tolist() == each.tokens
            torch.testing.assert_close(
                found.logprobs.exp(),
                expected.gather(1, found.ids.clamp(min=0)) * (found.ids >= 0),
                atol=0.1,
                rtol=0,
            )
