"""Users' own formats, from outside the package: examples/int6.py, and faulty ones written here."""

import json
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from support.driving import everywhere, forced_logits, open_engine, random_tokens, relative_error, same_bits
from support.tiny import load_reference, write_checkpoint
from support.weights import rough_weight

import gates
from gates.cli import main
from gates.formats import base
from gates.formats.registry import expected_error, find_format, is_lossless, source_digest, weight_formats

EXAMPLES = Path(__file__).parents[2] / "examples"
INT6 = "int6.Int6"
HALF = """
import gates

class Mine(gates.Format):
    bits = 16

    def quantize(self, weight):
        return {"values": weight.half()}

    def dequantize(self, stored, shape):
        return stored["values"]
"""
# A random model's logits lie close together, so KL alone is made to bind.
BY_KL = [
    "gate=quality",
    *(f"gate.quality.{limit}" for limit in ("max_mean_kl=0.1", "max_relative_l2=1")),
    *(f"gate.quality.{limit}=0" for limit in ("min_top1_agreement", "min_top10_overlap")),
]


@pytest.fixture(autouse=True)
def importable(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def command(model, tmp_path):
    """Runs the command line, and gives its exit code and its result."""
    (tmp_path / "prompts.txt").write_text("One, two,\nThe sky is\nName a river.\nAdd 17 and 3.\n")
    quick = [f"model.path={model}", f"prompts.file={tmp_path / 'prompts.txt'}", "generation.max_new_tokens=6"]
    quick += ["gate.throughput.enabled=false", f"hydra.run.dir={tmp_path / 'run'}"]

    def run(*arguments, device="cpu"):
        code = main([*quick, f"device={device}", *arguments])
        return code, json.loads((tmp_path / "run/result.json").read_text())

    return run


def write_format(folder, source=HALF):
    """Its import path, in a module of a new name."""
    module = f"mine_{uuid.uuid4().hex}"
    (folder / f"{module}.py").write_text(source)
    return f"{module}.Mine"


def install(folder, name, path):
    info = folder / f"package_{uuid.uuid4().hex}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {info.name.partition('-')[0]}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[gates.formats]\n{name} = {path.replace('.', ':')}\n")


def int6(weight):
    """The example's definition, a group at a time."""
    values = weight.float().numpy().copy()
    for row in values:
        for group in np.split(row, range(32, len(row), 32)):
            scale = np.float32(np.float16(max(np.abs(group).max() / np.float32(31), 2**-24)))
            group[:] = np.rint(group / scale).clip(-31, 31) * scale
    return torch.from_numpy(values)


def test_the_example_equals_its_definition_and_has_its_stated_size():
    weight = rough_weight(133, 201)
    assert torch.equal(find_format(INT6).quantize(weight).dequantize(), int6(weight))
    assert find_format(INT6).quantize(rough_weight(8, 256)).nbytes == 8 * 256 * 6.5 / 8


def test_it_runs_as_transformers_does_and_alike_in_any_batch(model, device):
    engine, reference = open_engine(model, device, everywhere(INT6)), load_reference(model)
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(int6(module.weight.data))
    sequences = [random_tokens(9 + seed, seed) for seed in range(9)]
    together = forced_logits(engine, sequences, 4)
    assert relative_error(together[0], reference(torch.tensor(sequences[:1])).logits[0, -5:]) < 0.02
    for sequence, logits in zip(sequences, together, strict=True):
        assert same_bits(forced_logits(engine, [sequence], 4)[0], logits)
    assert {(each.format, each.dequantized) for each in engine.placements} == {(INT6, True)}
    spec = json.loads((model / "config.json").read_text())
    sizes = {each.bytes_read for each in engine.placements if each.role == "down"}
    assert sizes == {spec["hidden_size"] * -(-spec["intermediate_size"] // 32) * (24 + 2)}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gates", "transformers"])
def test_a_gate_judges_the_example(command, device, engine):
    arguments = [f"policy={EXAMPLES / 'int6_mlp.yaml'}", f"model.engine={engine}", *BY_KL]
    code, result = command(*arguments, device=device)
    assert code == 0, result["summary"]
    placed = {(each["role"], each["format"]) for each in result["candidate"]["placements"]}
    assert {role for role, name in placed if name == INT6} == {"gate_up", "down"}
    limit = result["gates"]["quality"]["mean_kl"] / 2
    assert command(*arguments, f"gate.quality.max_mean_kl={limit}", device=device)[0] == 1


def test_a_trace_tells_the_examples_rounding_from_a_fault(command, device, tmp_path):
    _, result = command("mode=trace", f"policy.weights.down={INT6}", device=device)
    assert result["trace"]["first_difference"]["op"] == "down"
    assert [cause["kind"] for cause in result["trace"]["causes"]] == ["noise"]
    assert INT6 in result["trace"]["causes"][0]["sentence"]

    faulty = write_format(tmp_path, HALF.replace('stored["values"]', 'stored["values"].roll(1, 1)'))
    code, result = command("mode=trace", f"policy.weights.down={faulty}", device=device)
    assert (code, [(each["kind"], each["op"]) for each in result["trace"]["causes"]]) == (
        1,
        [("weights", "down")],
    )


@pytest.mark.slow
def test_a_search_chooses_the_example_and_its_policy_file_runs(command, device, tmp_path):
    code, result = command("mode=search", f"search.formats=[lossless12,{INT6}]", *BY_KL, device=device)
    assert code == 0, result["summary"]
    assert INT6 in result["search"]["winner"]["policy"]["weights"].values()
    winner = (tmp_path / "run/search_policy.yaml").rename(tmp_path / "winner.yaml")
    _, result = command(f"policy={winner}", *BY_KL, device=device)
    assert INT6 in {each["format"] for each in result["candidate"]["placements"]}


def test_an_entry_point_gives_a_format_its_name(model, tmp_path):
    install(tmp_path, "six", INT6)
    assert "six" in weight_formats()
    assert {each.format for each in open_engine(model, "cpu", everywhere("six")).placements} == {"six"}
    sides = [gates.engine_side(model, device="cpu", head=name) for name in ("six", INT6)]
    assert gates.align(*sides, [1, 2, 3])["first_difference"] is None


def test_an_entry_point_may_not_take_a_name_that_is_in_use(command, tmp_path):
    install(tmp_path, "tile_fp8", INT6)
    code, result = command("policy=tile_fp8_all")
    assert code == 2
    assert "Rename the entry point of int6.Int6" in result["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        ("Mine", "Other", "PYTHONPATH"),
        ("import gates", "import not_installed", "not_installed"),
        ("import gates", "import", "invalid syntax"),
        ("(gates.Format)", "", "subclass of gates.Format"),
        ("def dequantize", "def decode", "subclass of gates.Format"),
        ("bits = 16", "", "number of bits"),
        ("bits = 16", "bits, error = 16, 'low'", "no number"),
        ('{"values": weight.half()}', "weight.half()", "dict of tensors"),
        ('stored["values"]', 'stored["values"].T', "matrix's shape"),
        ('stored["values"]', 'stored["values"].int()', "return floats"),
        ('stored["values"]', 'stored["values"] / 0', "NaN or an infinity"),
    ],
)
def test_a_faulty_format_is_bad_input(command, tmp_path, old, new, remedy):
    code, result = command(f"policy.weights.down={write_format(tmp_path, HALF.replace(old, new))}")
    assert code == 2
    assert remedy in result["error"]["message"]


def test_quantize_gets_a_whole_matrix_of_its_own_and_keeps_its_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "SLAB_WEIGHTS", 1)
    name = write_format(tmp_path, HALF.replace("weight.half()", "weight.div_(weight.max())"))
    weight = rough_weight(300, 150).float()
    before = weight.clone()
    (slab,) = find_format(name).quantize_slabs(weight)
    assert torch.equal(weight, before)
    assert torch.equal(slab.dequantize(), before / before.max())
    assert slab.nbytes == 4 * 300 * 150  # what it stores, whatever `bits` says


def test_a_label_imports_no_code(tmp_path):
    name = write_format(tmp_path)
    assert (expected_error(name), is_lossless(name)) == (expected_error("nvfp4"), False)
    assert name.partition(".")[0] not in sys.modules
    assert find_format(name).error == expected_error(name) == expected_error("row_fp8")


@pytest.mark.parametrize("package", [False, True])
def test_the_digest_follows_the_source_and_its_helpers(tmp_path, monkeypatch, package):
    def digest(source, helper):
        """Of one import path, loaded afresh under a new entry point."""
        root = tmp_path / (name := f"named_{uuid.uuid4().hex}")
        (folder := root / "changing" if package else root).mkdir(parents=True)
        imports = "from . import rounding" if package else "from rounding import STEP"
        (folder / ("__init__.py" if package else "changing.py")).write_text(imports + source)
        (folder / "rounding.py").write_text(helper)
        install(root, name, "changing.Mine")
        monkeypatch.syspath_prepend(root)
        found = source_digest(name)
        del sys.modules["changing"], sys.modules["changing.rounding" if package else "rounding"]
        return found

    first = digest(HALF, "STEP = 1")
    assert digest(HALF, "STEP = 1") == first
    assert digest(HALF, "STEP = 2") != first
    assert digest(HALF.replace("half", "float"), "STEP = 1") != first


@pytest.mark.slow
def test_a_new_source_misses_the_baselines_cache(command, tmp_path, monkeypatch):
    name = write_format(tmp_path)

    def cached():
        return command(f"baseline.weights.down={name}", "policy=lossless")[1]["baseline"]["cached"]

    assert [cached(), cached()] == [False, True]
    monkeypatch.setattr(find_format(name), "source_digest", "edited")
    assert not cached()


@pytest.mark.slow
@pytest.mark.parametrize("naming", ["policy.head={}", "mode=search search.formats=[{}]"])
def test_a_new_source_is_not_resumed(command, tmp_path, monkeypatch, naming):
    name = write_format(tmp_path)

    def resumed():
        _, result = command(*naming.format(name).split(), *BY_KL, "resume=true")
        return any(note.startswith("Resumed") for note in result["notes"])

    assert [resumed(), resumed()] == [False, True]
    monkeypatch.setattr(find_format(name), "source_digest", "edited")
    assert not resumed()


def test_a_target_takes_no_arguments(model, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(f"head: {{_target_: {INT6}, group: 64}}")
    assert main([f"policy={tmp_path / 'mine.yaml'}", f"model.path={model}", f"hydra.run.dir={tmp_path}"]) == 2
    assert "subclass" in "".join(capsys.readouterr())
