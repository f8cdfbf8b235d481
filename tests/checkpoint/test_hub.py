"""The real hub client against a transport that answers in this process, so no socket opens."""

import hashlib
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import httpx
from support.gguf_writer import write_gguf
from support.tiny import edit_json, open_path, write_checkpoint

from gates.checkpoint import open_checkpoint
from gates.common.errors import InputError
from gates.settings.model import ModelSettings

REPO, COMMIT = "owner/tiny", "1" * 40


class FakeHub:
    def __init__(self, folder):
        self.folder, self.downloads = folder, set()
        self.fail = lambda request: None

    def __call__(self, request):
        if failure := self.fail(request):
            return failure
        path = request.url.path
        found = (file for file in self.folder.rglob("*") if file.is_file())
        sizes = {str(file.relative_to(self.folder)): file.stat().st_size for file in found}
        if "/tree/" in path:
            files = [
                {"type": "file", "path": name, "size": size, "oid": name} for name, size in sizes.items()
            ]
            return httpx.Response(200, json=files)
        if "/resolve/" not in path:
            siblings = [{"rfilename": name} for name in sizes]
            return httpx.Response(200, json={"id": REPO, "sha": COMMIT, "siblings": siblings})
        name = path.partition("/resolve/")[2].partition("/")[2]
        data = (self.folder / name).read_bytes()
        self.downloads.add(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        return httpx.Response(200, headers=headers, content=data)


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    fake = FakeHub(copy)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: fake(request))
    return fake


def unplugged(request):
    raise httpx.ConnectError("no route", request=request)


def test_only_what_is_needed_is_downloaded(hub, tmp_path, capsys):
    hub.folder = write_checkpoint(tmp_path / "sharded", shard_size="400KB")
    needed = {file.name for file in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (hub.folder / name).write_text("unwanted")
    checkpoint = open_path(REPO)
    assert checkpoint.name == REPO
    assert checkpoint.fingerprint() == open_path(hub.folder).fingerprint()
    assert hub.downloads == needed
    assert "Fetching" not in capsys.readouterr().err


def test_a_mirror_that_lists_no_trees_serves(hub):
    hub.fail = lambda request: "/tree/" in request.url.path and httpx.Response(404)
    assert open_path(REPO).fingerprint() == open_path(hub.folder).fingerprint()


def test_a_download_that_was_cut_short_does_not_open_without_a_network(hub):
    hub.fail = lambda request: request.url.path.endswith("generation_config.json") and httpx.Response(404)
    with pytest.raises(InputError, match="HTTP 404"):
        open_path(REPO)
    hub.fail = unplugged
    with pytest.raises(InputError, match=r"copy in the cache has no config\.json"):
        open_path(REPO)


def test_a_cached_model_opens_without_a_network(hub):
    online = open_path(REPO).fingerprint()
    hub.fail = unplugged
    assert open_path(REPO).fingerprint() == online


@pytest.mark.parametrize("offline", [False, True])
def test_a_model_that_transformers_cached_opens_without_a_network(offline, hub, monkeypatch):
    """transformers fetches the files one by one, and none that tokenizer.json replaces."""
    needed = [file.name for file in hub.folder.iterdir()]
    for name in ("vocab.json", "merges.txt", "special_tokens_map.json"):
        (hub.folder / name).write_text("{}")
    snapshot = Path(snapshot_download(REPO, allow_patterns=needed))
    hub.fail = unplugged
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert open_path(REPO).fingerprint() == open_path(hub.folder).fingerprint()
    (snapshot / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"Only a part .*chat_template.jinja"):
        open_path(REPO)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gpt2"}, "model_type=gpt2"), ({"quantization_config": {"quant_method": "awq"}}, "awq")],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(change, message, hub):
    edit_json(hub.folder / "config.json", **change)
    with pytest.raises(InputError, match=message):
        open_path(REPO)
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("part", "status", "code", "message"),
    [
        ("/resolve/", 401, "GatedRepo", "is gated.*HF_TOKEN"),
        ("/resolve/", 403, "GatedRepo", "is gated.*HF_TOKEN"),
        ("/api/", 401, "RepoNotFound", "neither a path .* nor a model on the hub"),
        ("/api/", 404, "RevisionNotFound", "has no revision 'v2'"),
        ("/api/", 403, "", "HTTP 403"),
        ("/api/", 503, "", "HTTP 503.*Try again"),
    ],
)
def test_the_hubs_refusals_name_cause_and_remedy(part, status, code, message, hub):
    hub.fail = lambda request: (
        part in request.url.path and httpx.Response(status, headers={"X-Error-Code": code})
    )
    with pytest.raises(InputError, match=message):
        open_checkpoint(ModelSettings(path=REPO, revision="v2"))


def test_no_network(hub):
    hub.fail = unplugged
    with pytest.raises(InputError, match=r"cannot be reached \(no route\)"):
        open_path(REPO)


def test_a_repository_of_gguf_files(hub):
    (hub.folder / "config.json").unlink()
    with pytest.raises(InputError, match=f"as in {REPO}:Q8_0"):
        open_path(REPO)


@pytest.fixture
def gguf_hub(hub, original, tmp_path):
    hub.folder = tmp_path / "repository"
    (hub.folder / "BF16").mkdir(parents=True)
    write_gguf(original, hub.folder / "tiny-Q8_0.gguf", "Q8_0")
    write_gguf(original, hub.folder / "BF16/tiny-BF16.gguf", split=15)
    for name in ("mmproj-Q8_0", "tiny-Q4_0_4_4", "tiny-Q4_K_M", "tiny-UD-Q4_K_M"):
        (hub.folder / f"{name}.gguf").write_text("unwanted")
    return hub


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("q8_0", ["tiny-Q8_0.gguf"]),
        ("tiny-Q8_0.gguf", ["tiny-Q8_0.gguf"]),
        ("BF16", [f"BF16/tiny-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]),
    ],
)
def test_a_gguf_file_is_downloaded_alone_and_then_cached(quant, files, gguf_hub, monkeypatch):
    expected = open_path(gguf_hub.folder / files[0]).fingerprint()
    assert open_path(f"{REPO}:{quant}").fingerprint() == expected
    assert gguf_hub.downloads == set(files)
    gguf_hub.fail = unplugged
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert open_path(f"{REPO}:{quant}").fingerprint() == expected
        with pytest.raises(InputError, match="its copy in the cache has no GGUF file for Q4_K_M"):
            open_path(f"{REPO}:Q4_K_M")


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ("F16", "no GGUF file for F16.*BF16/tiny-BF16, tiny-Q4_0_4_4"),
        ("Q4_0", "no GGUF file for Q4_0"),
        ("Q4_K_M", "several .* one of: tiny-Q4_K_M, tiny-UD-Q4_K_M"),
    ],
)
def test_no_gguf_file_is_guessed(quant, message, gguf_hub):
    with pytest.raises(InputError, match=message):
        open_path(f"{REPO}:{quant}")
    assert not gguf_hub.downloads
