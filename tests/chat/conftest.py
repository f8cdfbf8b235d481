import pytest
from support.stand_in import Vllm
from support.stand_in_chat import talking, write_talker

from gates.engines.server.backend import ServerBackend
from gates.engines.server.probe import connect
from gates.modes.gate.checks.chat import chat_check
from gates.prompts import Prompt, Request, tokens_of
from gates.settings.gate import ChatSettings
from gates.settings.model import ModelSettings
from gates.settings.run import Settings
from gates.settings.server import ServerSettings


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def serve(talker, stopped_later):
    def start(kind=Vllm, folder=talker, **changes):
        return stopped_later(kind(folder, **{"logits": talking(talker)} | changes))

    return start


@pytest.fixture
def connect_to(talker):
    model = ServerBackend().open(ModelSettings(path=str(talker)))
    return lambda server: connect(ServerSettings(url=server.url), model)


@pytest.fixture
def check(talker, tmp_path):
    """The chat check of a stand-in. Each of `log` holds the fields of one logged request."""

    def run(candidate, baseline=None, log=({},), folder=talker, answers=2, answer_tokens=80, **server):
        model, settings, prompts = ServerBackend().open(ModelSettings(path=str(folder))), Settings(), []
        settings.gate.chat = ChatSettings(answers=answers, answer_tokens=answer_tokens)
        settings.policy.server = ServerSettings(url=candidate.url, **server)
        for number, fields in enumerate(log):
            fields = {"messages": [{"role": "user", "content": f"Secret {number}"}]} | fields
            prompt = {name: fields.pop(name, None) for name in ("messages", "tools")}
            request = Request(f"line {number}", **prompt, parameters=fields)
            prompts.append(Prompt(tokens_of(request, model.tokenizer()), "", request))
        reference = connect(ServerSettings(url=baseline.url), model) if baseline else None
        runner = connect(settings.policy.server, model)
        result = chat_check(model, prompts, settings, tmp_path, runner, reference).check
        assert result["passed"] == (not result["differences"])
        return result | {"names": [each["name"] for each in result["differences"]]}

    return run
