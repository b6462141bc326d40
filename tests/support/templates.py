"""Chat templates that write tool calls as each family's real ones do."""

from tests.support.scripted import TEMPLATE


def with_calls(calls, before="", ending=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for call in m.tool_calls %}"
        "{% set name = call.function.name %}{% set arguments = call.function.arguments %}"
        + calls
        + "{% endfor %}"
        + ending
        + "{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}"
    )


_LATER = "{{ '' if loop.first else %r }}"
_JSON = '{"name": "{{ name }}", "%s": {{ arguments | tojson }}%s}'
_XML = (
    "<function={{ name }}>\n{% for key, value in arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
)

TEMPLATES = {
    "hermes": with_calls(
        _LATER % "\n" + "<tool_call>\n" + _JSON % ("arguments", "") + "\n</tool_call>"
    ),
    "qwen_xml": with_calls(_LATER % "\n" + "<tool_call>\n" + _XML + "\n</tool_call>"),
    "llama3": with_calls(_JSON % ("parameters", "")),
    "mistral": with_calls(
        _LATER % ", " + _JSON % ("arguments", ', "id": "{{ call.id }}"'), "[TOOL_CALLS][", "]"
    ),
    "mistral_args": with_calls(
        "[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ arguments | tojson }}"
    ),
    "generic": TEMPLATE,
}
THINKING = TEMPLATE + (
    "{% if enable_thinking is false %}<think></think>"
    "{% elif reasoning_effort == 'high' %}<think>{% endif %}"
)
