"""A URL's password reaches the job, and nothing else. No test here connects to anything."""

import base64
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from gates.cli import main
from gates.common import passwords
from gates.common.errors import InputError
from gates.common.process import restoring_environment
from gates.config.app import App
from gates.engines.server.client import Client
from gates.launch import modes
from gates.settings.server import ServerSettings

SECRET = "hunter2"
URL = f"http://me:{SECRET}@127.0.0.1:9"
SOURCES = {
    "typed": [f"policy.server.url={URL}"],
    "nested": [f"policy.server={{url:'{URL}',model:'a@b'}}"],
    "file": ["policy=served"],
    "sweeper": ["-cn", "swept"],
    "label": [f"+where={URL}", "policy.server.url=${where}"],
    "variable": ["policy.server.url=${oc.env:URL}", "policy.name=${policy.server.url}"],
    "default": [f"policy.server.url='${{oc.env:UNSET,{URL}}}'"],
    "only the password": ["policy.server.url=http://me:${oc.env:SECRET}@127.0.0.1:9"],
    "all but the password": [f"policy.server.url=http://${{oc.env:ME}}:{SECRET}@${{oc.env:AT}}"],
}


@pytest.fixture(autouse=True)
def leaks(tmp_path, monkeypatch, capfd):
    """Runs in a folder of its own, and finds the password in what was printed and written there."""
    conf, work = tmp_path / "conf", tmp_path / "work"
    (conf / "policy").mkdir(parents=True)
    (conf / "policy/served.yaml").write_text(f"server:\n  url: {URL}\n")
    (conf / "policy/broken.yaml").write_text(f"server: {{url: {URL} [")
    (conf / "swept.yaml").write_text(
        f"defaults: [config, _self_]\nhydra:\n  sweeper:\n    params:\n      policy.server.url: {URL}\n"
    )
    work.mkdir()
    monkeypatch.chdir(work)
    for name, value in {"URL": URL, "SECRET": SECRET, "ME": "me", "AT": "127.0.0.1:9"}.items():
        monkeypatch.setenv(name, value)

    def find():
        texts = {
            str(path): str(path).encode() + path.read_bytes() for path in work.rglob("*") if path.is_file()
        }
        texts["printed"] = "".join(capfd.readouterr()).encode()
        return [name for name, text in texts.items() if SECRET.encode() in text]

    with restoring_environment():
        yield find


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.slow
def test_it_reaches_the_job_and_nothing_else(source, leaks, monkeypatch):
    reached = []

    def run(settings, folder, arguments):
        reached.append(passwords.real_url(settings.policy.server.url))
        print(arguments)
        raise ConnectionError(f"No answer from {reached[-1]}")

    monkeypatch.setattr(modes, "run", run)
    arguments = ["-cd", "../conf", *SOURCES[source]]
    assert main([*arguments, "-m", "hydra.sweep.subdir=j${hydra.job.num}${hydra.job.override_dirname}"]) == 3
    assert main([*arguments, "--cfg", "all"]) == main([*arguments, "--cfg", "job", "--resolve"]) == 0
    assert (reached, leaks()) == ([URL], [])


@pytest.mark.parametrize("password", ["p@ss/w#rd?", "it's a, b", "a%40b", "pä:ß"])
@pytest.mark.slow
def test_each_side_and_job_keeps_its_own(password):
    urls = [f"http://me:{password}{number}@[::1]:9/v1" for number in range(3)]
    overrides = [f'baseline.server.url="{urls[0]}"', f'policy.server.url="{urls[1]}","{urls[2]}"']
    tasks = App().plan(overrides, multirun=True).tasks
    assert password not in repr(tasks)
    held = [tasks[0].settings.baseline.server.url, *(task.settings.policy.server.url for task in tasks)]
    code = "import sys; from gates.common.passwords import real_url; print(list(map(real_url, sys.argv[1:])))"
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}; {code}", *held]
    assert subprocess.check_output(command, text=True) == f"{urls}\n"
    del os.environ[passwords.VARIABLE]
    with pytest.raises(InputError, match="pass on the environment"):
        passwords.real_url(held[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [f"policy.server.ulr={URL}"],
        [f"--url={URL}"],
        [URL],
        [f"policy.server.url=me:{SECRET}@127.0.0.1:9"],
        [f"policy.server.url={URL},{URL}/v1"],
        ["-m", f"policy.server.url=http://me:{SECRET},x@127.0.0.1:9"],
        [f"+pw={SECRET}", "policy.server.url=http://me:${pw}@127.0.0.1:9"],
        ["generation.batch_size=${oc.env:URL}"],
        ["policy=broken"],
    ],
)
def test_no_error_quotes_it(arguments, leaks):
    assert main(["-cd", "../conf", "hydra.run.dir=run", *arguments]) == 2
    assert leaks() == []


@pytest.mark.slow
@pytest.mark.parametrize("multirun", [False, True])
def test_a_printed_command_asks_for_the_password(capfd, multirun):
    (task,) = App().plan([f"policy.server.url={URL}"], multirun).tasks
    assert task.arguments == ["policy.server.url=http://me:***@127.0.0.1:9"]
    assert main([f"baseline.server.url={URL}", *task.arguments]) == 2
    assert "${oc.env:NAME}" in capfd.readouterr().err


@pytest.mark.parametrize(("launcher", "plugin"), [("joblib", "joblib"), ("submitit_local", "submitit")])
@pytest.mark.slow
def test_no_launcher_writes_it(launcher, plugin, leaks):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    sides = ["policy=served", "baseline.server.url=${oc.env:URL}", f"+where={URL}"]
    assert main(["-cd", "../conf", "-m", f"hydra/launcher={launcher}", *sides, "mode=none"]) == 2
    assert leaks() == []


def test_prompts_and_a_launchers_settings_stay_as_given():
    overrides = [f"prompts.texts=['{URL}']", f"+hydra.job.env_set.PROXY={URL}"]
    seen = []
    App().plan(overrides, multirun=False).launch(
        lambda task: seen.extend([*task.settings.prompts.texts, os.environ["PROXY"]])
    )
    assert seen == [URL, URL]


KEY = f"sk-{SECRET}-0123"
AT = "policy.server.url=http://127.0.0.1:9"


@pytest.mark.parametrize(
    "credentials", [KEY, f"{KEY}:", f"{KEY}:x-oauth-basic", f":{KEY}", "${oc.env:SECRET}"]
)
@pytest.mark.slow
def test_a_key_as_the_user_reaches_the_job_and_nothing_else(credentials, leaks, monkeypatch):
    reached = []

    def run(settings, folder, arguments):
        reached.append(passwords.real_url(settings.policy.server.url))
        raise ConnectionError(f"No answer from {reached[-1]} in {arguments}")

    monkeypatch.setattr(modes, "run", run)
    url = f"http://{credentials}@127.0.0.1:9"
    arguments = [f"policy.server.url={url}", f"+ci='http://127.0.0.1:9/?build=7&token={KEY}'"]
    assert main([*arguments, "-m", "hydra.sweep.subdir=j${hydra.job.override_dirname}"]) == 3
    assert main([*arguments, "--cfg", "all", "--resolve", "-p", "policy"]) == 0
    assert (reached, leaks()) == ([url.replace("${oc.env:SECRET}", SECRET)], [])
    assert "build=7" in next(Path().rglob("result.json")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [f"{AT}/v1?k={KEY}"],
        [f"{AT}/v1?k=a@{KEY}"],
        [f"{AT}#{KEY}"],
        ["-m", f"{AT}/v1?k={KEY},b"],
        [f"policy.server.url=127.0.0.1:9?{KEY}"],
        [f"policy.server.url=http://{KEY}/x@127.0.0.1:9"],
        [f"+where={AT.partition('=')[2]}?k={KEY}", "policy.server.url=${where}"],
        [f"+key={KEY}", "policy.server.url=http://${key}@127.0.0.1:9"],
        [AT, f"policy.server.api_key_env={KEY}"],
        [AT, "-m", f"policy.server.api_key_env={KEY},{KEY}4"],
        [f"policy.server={{url:'http://127.0.0.1:9',api_key_env:{KEY}}}"],
        [AT, "policy.server.api_key_env=${oc.env:SECRET}"],
        [AT, f"+key={KEY}", "policy.server.api_key_env=${key}"],
        [AT, "policy.server.api_key_env=SECRET", "hydra.job.env_copy=[SECRET]"],
        [AT, "policy.server.api_key_env=NEW", f"+hydra.job.env_set.NEW={KEY}"],
        [AT, "--api-key", KEY],
    ],
)
def test_a_key_in_the_wrong_place_is_refused_and_not_recorded(arguments, leaks, monkeypatch):
    monkeypatch.setattr(modes, "run", lambda settings, *_: Client(settings.policy.server))
    assert main(["hydra.run.dir=run", *arguments]) == 2
    assert leaks() == []


def test_the_name_of_a_variable_stays_and_its_value_does_not(capfd):
    for value, shown in (("SECRET", "SECRET"), ("${oc.env:SECRET}", "***")):
        assert main([AT, f"policy.server.api_key_env={value}", "--cfg", "job", "--resolve"]) == 0
        assert f"api_key_env: {shown}\n" in capfd.readouterr().out


@pytest.mark.parametrize("credentials", [f"{KEY}:", f"{KEY}:x", f"me:{KEY}/+", "me:pw"])
def test_a_server_cannot_repeat_the_credentials(credentials):
    client = Client(ServerSettings(url=f"http://{credentials}@127.0.0.1:9"))
    basic = base64.b64encode(credentials.encode()).decode()
    escaped = quote(KEY + "/+", safe="") * (KEY in credentials)
    said = client.quote(f"An upward call from {credentials}, or {escaped}: Basic {basic}")
    client.close()
    assert said.startswith("An upward call from")
    assert said.rstrip("=").endswith("Basic ***")
    assert credentials not in said
    assert KEY not in said
