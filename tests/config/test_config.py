import itertools
import os
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from omegaconf import OmegaConf

from gates.cli import main
from gates.common.errors import InputError
from gates.config.app import App
from gates.config.files import escape, unescape
from gates.settings.policy import ROLES, RoleFormats
from gates.settings.side import SideSettings

POLICIES = {
    "bf16": SideSettings(),
    "lossless": SideSettings(weights=RoleFormats(*["lossless12"] * 4), head="lossless12"),
    "lossless_certified": SideSettings(weights=RoleFormats(*["lossless12"] * 4), head="certified_fp8"),
    "fp8_dynamic": SideSettings(weights=RoleFormats(*["row_fp8"] * 4), activations="fp8_token"),
    "fp8_kv": SideSettings(kv_cache="fp8"),
    "certified_head": SideSettings(head="certified_fp8"),
    **{
        f"{name}_gate_up": SideSettings(weights=RoleFormats(gate_up=name))
        for name in ("block_fp8", "fp8_int4")
    },
    **{
        f"{name}_all": SideSettings(weights=RoleFormats(*[name] * 4))
        for name in ("block_fp8", "fp8_int4", "tile_fp8", "nvfp4", "int8", "int4", "mxfp4")
    },
    **{
        f"{name}_head": SideSettings(head=name)
        for name in ("block_fp8", "fp8_int4", "w8a8_fp8", "refined_fp8")
    },
}
HOSTILE = ["${oc.env:HOME}", "echo ${", r"\${a} \\${b}", "???", "${policy.name} \\"]


@pytest.fixture
def conf(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


def settings_of(*overrides, folder=None):
    (task,) = App([folder] if folder else []).plan(overrides, multirun=False).tasks
    return task.settings


@pytest.mark.slow
def test_help_lists_the_choices_without_torch(conf):
    code = "import sys; from gates.cli import main; main(sys.argv[2:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}; {code}", "-"]
    folder = conf("policy/mine.yml", "head: row_fp8")
    shown = subprocess.run([*command, "--help", "-cd", folder], capture_output=True, text=True, check=True)
    assert {*POLICIES, "mine", "smollm2_135m", "large"} <= set(shown.stdout.replace(",", "").split())


@pytest.mark.slow
def test_each_shipped_policy_is_what_its_name_says():
    tasks = App().plan(["policy=glob(*)"], multirun=True).tasks
    found = {task.settings.policy.name: replace(task.settings.policy, name="bf16") for task in tasks}
    assert found == POLICIES


def test_defaults():
    settings = settings_of()
    settings.validate()
    assert (settings.policy.name, settings.baseline, settings.gate.name) == ("bf16", SideSettings(), "strict")


def test_the_length_is_the_suites_unless_given():
    assert settings_of("prompts=large").generation.max_new_tokens == 128
    assert settings_of("prompts=large", "generation.max_new_tokens=5").generation.max_new_tokens == 5


@pytest.mark.slow
@pytest.mark.parametrize("key", ["baseline", "policy@baseline"])
def test_baseline_in_a_sweep_from_a_users_folder(conf, key):
    app = App([conf("policy/mine.yaml", "head: row_fp8")])
    tasks = app.plan([f"{key}=glob([mine,lossless])", "baseline.kernels=vendor"], multirun=True).tasks
    found = [(task.name, task.settings.baseline.head, task.settings.baseline.kernels) for task in tasks]
    assert found == [("baseline=lossless", "lossless12", "vendor"), ("baseline=mine", "row_fp8", "vendor")]
    assert tasks[1].arguments[2:] == ["baseline=mine", "baseline.kernels=vendor"]
    assert tasks[1].settings.policy.kernels == "invariant"


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "encoding"), [("yaml", "utf-8-sig"), ("yml", "utf-16")])
def test_a_plain_policy_file(conf, suffix, encoding):
    text = "weights:\r\n  down: row_fp8\r\nlayers: {3: {down: bf16}}\r\n"
    folder = conf(f"policy/mine.{suffix}", text.encode(encoding))
    expected = SideSettings("mine", RoleFormats(down="row_fp8"), {3: {"down": "bf16"}})
    assert settings_of("policy=mine", folder=folder).policy == expected


def test_a_policy_by_its_path(conf, monkeypatch):
    monkeypatch.chdir(conf("found/bf16.yaml", "defaults: [/policy/lossless@_here_]\nhead: row_fp8"))
    policy = settings_of("policy=found/bf16.yaml").policy
    assert (policy.weights.qkv, policy.head) == ("lossless12", "row_fp8")


@pytest.mark.slow
def test_layers_from_the_command_line_add_to_the_files(conf):
    folder = conf("policy/mine.yaml", "layers: {3: {down: row_fp8, qkv: row_fp8}}")
    overrides = ["policy=mine", "policy.layers.3.down=bf16,nvfp4", "policy.layers={10:{qkv:nvfp4}}"]
    policies = [task.settings.policy for task in App([folder]).plan(overrides, multirun=True).tasks]
    assert [policy.layers for policy in policies] == [
        {3: {"down": name, "qkv": "row_fp8"}, 10: {"qkv": "nvfp4"}} for name in ("bf16", "nvfp4")
    ]


def test_a_changed_policy_does_not_keep_the_presets_name():
    assert settings_of("policy.weights.down=nvfp4").policy.name == "bf16+weights.down=nvfp4"
    assert settings_of("policy.weights.down=nvfp4", "policy.name=mine").policy.name == "mine"


def test_a_path_needs_no_quotes():
    assert settings_of("prompts.file=~/données (1)/it's.txt").prompts.file == "~/données (1)/it's.txt"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["polcy=bf16"], ["Did you mean policy?", "generation"]),
        (["+generation.batchsize=1"], ["batch_size", "stop_at_eos"]),
        (["+polcy=nvfp4_all"], ["Did you mean policy?", "labels.polcy"]),
        (["+polcy.head=nvfp4"], ["Did you mean policy?"]),
        (["+mine={head:nvfp4}"], ["no setting mine"]),
        (["+experiment=night"], ["--config-dir"]),
        (["--multirn"], ["--multirn", "--help"]),
        (["policy.weights.up=bf16"], ROLES),
        (["policy.weights=bf16"], ROLES),
        (["baseline=losless"], ["Did you mean lossless?", "nvfp4_all"]),
        (["policy=typo"], ["policy.weights.dwn", *ROLES]),
        (["policy=broken"], ["broken.yaml", "line 1"]),
        (["policy=empty"], ["empty.yaml", "no settings"]),
        (["policy=gone.yaml"], ["no file gone.yaml"]),
        (["policy=[bf16,lossless]"], ["one name"]),
        (["policy=bf16,lossless"], ["--multirun"]),
        (["policy.layers.first.down=bf16"], ["policy.layers.3.down=bf16"]),
        (["generation.batch_size=many"], ["generation.batch_size", "Integer"]),
        (["prompts.texts=[1e3]"], ["quotes"]),
        (["model=org/name"], ["model.path="]),
        (["lossless"], ["KEY=VALUE"]),
        (["-m", "policy=glob(fp4*)"], ["no jobs"]),
        (["-m", "policy=bf16,typo"], ["policy.weights.dwn"]),
        (["-m", "policy=bf16,lossless", "hydra.sweep.subdir=same"], ["share a folder"]),
    ],
)
def test_a_bad_config_exits_2_before_any_job(conf, overrides, words, capsys, monkeypatch):
    conf("policy/typo.yaml", "weights: {dwn: row_fp8}")
    conf("policy/broken.yaml", "weights: {")
    folder = conf("policy/empty.yaml", "")
    monkeypatch.chdir(folder)
    assert main([*overrides, "--config-dir", "."]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert "Traceback" not in message
    assert not (folder / "outputs").exists()


@pytest.mark.parametrize(
    "name", ["policy/bf16.yaml", "policy/lossless.yml", "config.yaml", "prompts/long.yaml"]
)
def test_a_users_file_with_a_shipped_name_is_refused(conf, name):
    with pytest.raises(InputError, match=f"{name} has the same name"):
        App([conf(name, "head: row_fp8")])


def test_two_of_the_users_folders_may_not_share_a_name(conf):
    conf("a/x.yaml", "device: cpu")
    folder = conf("b/x.yml", "device: cpu")
    with pytest.raises(InputError, match=r"x\.yml has the same name"):
        App([folder / "a", folder / "b"])


@pytest.mark.parametrize("again", ["1", "'1'", "'01'", "0x1"])
def test_the_entries_of_a_repeated_key_are_merged(conf, again):
    text = f"layers:\n  1: &both {{down: nvfp4}}\n  2: *both\n  {again}: {{qkv: row_fp8, down: nvfp4}}\n"
    text += "layers: {3: {<<: *both, down: row_fp8}}"
    layers = settings_of("policy=mine", folder=conf("policy/mine.yaml", text)).policy.layers
    assert layers == {1: {"down": "nvfp4", "qkv": "row_fp8"}, 2: {"down": "nvfp4"}, 3: {"down": "row_fp8"}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("layers:\n  1: {down: nvfp4}\n  '1': {down: bf16}", "line 3, gives 1.down a second"),
        ("head: row_fp8\nhead: bf16", "line 2, gives head a second"),
    ],
)
def test_entries_that_disagree_are_refused(conf, text, words):
    with pytest.raises(InputError, match=words):
        settings_of("policy=mine", folder=conf("policy/mine.yaml", text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(5)),
            "each alias",
        ),
        ("layers: &a {1: *a}", "inside what it names"),
        ("head: " + "[" * 40 + "]" * 40, "nested deeper"),
    ],
    ids=["aliases", "recursion", "depth"],
)
def test_a_config_file_is_bounded(conf, text, words):
    with pytest.raises(InputError, match=words):
        settings_of("policy=mine", folder=conf("policy/mine.yaml", text))


@pytest.mark.slow
def test_lists_and_free_keys_as_overrides():
    options = ["prompts.template_options.enable_thinking=false", "prompts.template_options.effort=low"]
    assert settings_of(*options).prompts.template_options == {"enable_thinking": False, "effort": "low"}
    assert settings_of("gate.allow=[chat_template,truncation]").gate.allow == ["chat_template", "truncation"]


def test_an_experiment_sets_what_the_command_line_leaves(conf):
    text = "# @package _global_\ndefaults:\n  - override /policy: nvfp4_all\n  - override /prompts: large\n"
    folder = conf("experiment/night.yaml", text + "generation: {batch_size: 2}\ndevice: cpu")
    settings = settings_of("+experiment=night", "device=cuda", folder=folder)
    assert (settings.policy.name, settings.prompts.name) == ("nvfp4_all", "large")
    assert (settings.generation.batch_size, settings.device, settings.labels) == (2, "cuda", {})


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["+experiment=night"], ["+experiment=suite", "gate=release"]])
def test_an_experiments_suite_wins_over_the_release_gates(conf, arguments):
    start = "# @package _global_\ndefaults:\n  - override /prompts: long\n"
    conf("experiment/suite.yaml", start)
    settings = settings_of(
        *arguments, folder=conf("experiment/night.yaml", f"{start}  - override /gate: release")
    )
    assert (settings.gate.name, settings.prompts.name) == ("release", "long")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"), [("nigth", "Did you mean night"), ("night", "@package _global_"), ("typo", "devcie")]
)
def test_an_experiment_that_would_change_nothing_is_refused(conf, name, words):
    conf("experiment/typo.yaml", "# @package _global_\ndevcie: cpu")
    with pytest.raises(InputError, match=words):
        settings_of(f"+experiment={name}", folder=conf("experiment/night.yaml", "device: cpu"))


@pytest.mark.slow
def test_labels_name_jobs_and_can_be_interpolated():
    overrides = ["+build=7,8", "++team=serving", "labels.devices=2", "policy.name=${team}-${build}"]
    tasks = App().plan(overrides, multirun=True).tasks
    assert [(task.name, task.settings.policy.name) for task in tasks] == [
        ("+build=7", "serving-7"),
        ("+build=8", "serving-8"),
    ]
    assert tasks[1].settings.labels == {"build": 8, "team": "serving", "devices": 2}
    assert settings_of(*tasks[1].arguments) == tasks[1].settings


@pytest.mark.slow
def test_completion(conf):
    def completion(request, line=""):  # in a process of its own, as a shell runs it
        command = [sys.executable, "-m", "gates", "-sc", request]
        return subprocess.check_output(command, env=os.environ | {"COMP_LINE": line}, text=True)

    def offered(line):
        return completion("query=bash", line).split()

    folder = conf("experiment/night.yaml", "# @package _global_\ndevice: cpu")
    assert offered("gates -m baseline=lossl") == ["baseline=lossless", "baseline=lossless_certified"]
    assert offered("gates policy.layers.3.down=bf16 generation.b") == ["generation.batch_size="]
    assert offered(f"gates -cd {folder} +experiment=") == ["+experiment=night"]
    assert "policy=" in offered("gates ")
    script = completion("install=bash") + "complete -p gates"
    assert subprocess.run(["bash", "-c", script], capture_output=True).stdout.endswith(b" gates\n")


@pytest.mark.slow
def test_help_into_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "gates", "--help"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.slow
def test_prompts_are_never_resolved(conf):
    folder = conf("prompts/mine.yaml", yaml.safe_dump({"texts": HOSTILE}))
    assert settings_of("prompts=mine", folder=folder).prompts.texts == HOSTILE
    typed = "prompts.texts=[" + ",".join(f"'{text}'" for text in HOSTILE[:4]) + "]"
    (task,) = App().plan([typed], multirun=True).tasks
    assert (task.settings.prompts.texts, task.arguments) == (HOSTILE[:4], [typed])


def test_escaping_agrees_with_omegaconf():
    for pieces in itertools.product(["\\", "${", "}", "$", "a"], repeat=4):
        text = "".join(pieces)
        assert OmegaConf.create({"text": escape(text)}).text == text == unescape(escape(text))


def test_other_settings_still_interpolate(monkeypatch):
    monkeypatch.setenv("MODEL", "org/name")
    assert settings_of("model.path=${oc.env:MODEL}").model.path == "org/name"


@pytest.mark.slow
@pytest.mark.parametrize("multirun", [False, True])
def test_runs_in_the_same_second_get_folders_of_their_own(multirun, monkeypatch):
    clock = Mock(now=Mock(return_value=datetime(2030, 1, 2, 3, 4, 5)))
    monkeypatch.setattr("hydra.core.utils.datetime", clock)
    first, second = (App().plan([], multirun).folder for _ in range(2))
    assert first != second
    assert first.name.startswith("03-04-05")
    assert first.parent == second.parent == Path("outputs/2030-01-02").absolute()


def test_cfg_prints_the_config(capsys):
    assert main(["--cfg", "job", "--resolve", "prompts=large", "-p", "generation"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["max_new_tokens"] == 128
