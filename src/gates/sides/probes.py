"""Texts and conversations on which a converted tokenizer or chat template tends to go wrong."""

from gates.prompts import Request
from gates.prompts.request import Message

HARD_TEXTS = (
    "In 2031, 1234567890 parts cost $4,096.50, or 3.14159e-10% of ½ of ٤٢.",
    "She'd say they're FINE, but WE'LL see: it isn't O'Neil's 'quote' or ’this’.",
    "def parse_XMLHttpRequest(self):\n\tif a<=b and c!=d:\n        return {'k': [1,2]}  # ok\n",
    "one  two   three    four\n\n\nfive \n six\r\nseven\t\t\u00a0eight   ",
    "https://example.org/a/b?c=d&e=%20#f ...!!! ?/\n-----\n====> C:\\dir\\file.txt",
    "Grüße aus Köln, ¿qué tal? İstanbul, Привет, Ελλάδα, tiếng Việt",
    "今天天气很好。東京タワーへ行く。안녕하세요 สวัสดีครับ नमस्ते مرحبا",
    "🙂👍🏽 👩\u200d🔬 🇵🇪 𝔘 ﬁ ① Ｆｕｌｌ ™",
)
UNPORTABLE_TEXTS = (" one space first", "   three spaces first", "cafe\u0301 A\u030a")
"""No GGUF file can follow its source on these: llama.cpp composes no characters, and gives SentencePiece a
leading space even where there is one."""

_SYSTEM = {"role": "system", "content": "Answer in one sentence."}
_QUESTION = {"role": "user", "content": "How far is Lima from Cusco?"}
_ANSWER = {"role": "assistant", "content": "About 570 km by air."}
_FOLLOW_UP = {"role": "user", "content": "And by road?"}
_THOUGHT = {"role": "assistant", "content": "<think>\nBy air, then.\n</think>\n\nAbout 570 km."}
_PLACE = {"type": "string", "description": "A city"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "distance",
        "description": "Kilometres from Lima",
        "parameters": {"type": "object", "properties": {"to": _PLACE}, "required": ["to"]},
    },
}
# Mistral's templates take only ids of nine characters.
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "distance", "arguments": {"to": "Cusco"}},
}
_TOOL_USE: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "572"},
]

CONVERSATIONS = (
    Request("a single question", messages=[_QUESTION]),
    Request("a system message", messages=[_SYSTEM, _QUESTION]),
    Request("a second turn", messages=[_QUESTION, _ANSWER, _FOLLOW_UP]),
    Request("a second turn after a system message", messages=[_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP]),
    Request("a message with spaces around it", messages=[{"role": "user", "content": "  Hello \n\n"}]),
    Request("an earlier answer with reasoning", messages=[_QUESTION, _THOUGHT, _FOLLOW_UP]),
    Request("enable_thinking=false", messages=[_QUESTION], options={"enable_thinking": False}),
    Request("a question with tools", messages=[_QUESTION], tools=[_TOOL]),
    Request("a tool's call and result", messages=_TOOL_USE, tools=[_TOOL]),
)
