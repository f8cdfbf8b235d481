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
"""Texts that no GGUF file can split as its source does. llama.cpp composes no characters, and with
SentencePiece it adds a leading space even where there is one."""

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
_OTHER_TOOL = {
    "type": "function",
    "function": {
        "name": "altitude",
        "description": "Metres above the sea",
        "parameters": {"type": "object", "properties": {"of": _PLACE}, "required": ["of"]},
    },
}


def _calls(*cities: str) -> list[Message]:
    """An assistant's turn with a call for each city, and the results."""
    ids = {city: f"{city:0<9}" for city in cities}  # Mistral's templates take only ids of nine characters.
    calls = [
        {"id": ids[city], "type": "function", "function": {"name": "distance", "arguments": {"to": city}}}
        for city in cities
    ]
    results = [{"role": "tool", "tool_call_id": ids[city], "content": f"{len(city)}72"} for city in cities]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


CONVERSATIONS = (
    Request("a single question", messages=[_QUESTION]),
    Request("a system message", messages=[_SYSTEM, _QUESTION]),
    Request("a second turn", messages=[_QUESTION, _ANSWER, _FOLLOW_UP]),
    Request("a second turn after a system message", messages=[_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP]),
    Request("a message with spaces around it", messages=[{"role": "user", "content": "  Hello \n\n"}]),
    Request("an earlier answer with reasoning", messages=[_QUESTION, _THOUGHT, _FOLLOW_UP]),
    Request("enable_thinking=false", messages=[_QUESTION], options={"enable_thinking": False}),
    Request("a question with tools", messages=[_QUESTION], tools=[_TOOL]),
    Request("two tools after a system message", messages=[_SYSTEM, _QUESTION], tools=[_TOOL, _OTHER_TOOL]),
    Request("a tool's call and result", messages=[_QUESTION, *_calls("Cusco")], tools=[_TOOL]),
    Request("three calls in a turn", messages=[_QUESTION, *_calls("Cusco", "Puno", "Ica")], tools=[_TOOL]),
    Request("a call after a result", messages=[_QUESTION, *_calls("Cusco"), *_calls("Puno")], tools=[_TOOL]),
    Request(
        "a question after a tool's result",
        messages=[_QUESTION, *_calls("Cusco"), _ANSWER, _FOLLOW_UP],
        tools=[_TOOL],
    ),
)
