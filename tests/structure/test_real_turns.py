"""A hybrid model finds where to take checkpoints under the templates that such models have."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from backends.engine.generation import GenerationEngine
from backends.engine.sequence import common_prefix
from backends.llamacpp.model import GGUFModel
from gateway.chat.conversation import Message, Reasoning, Text, ToolCall
from tests.support import histories, scripted
from tests.support.driving import greedy, run
from tests.support.llama_source import templates, vocabulary_file
from tests.support.replies import ByteTokenizer, Model, control_tokens

pytestmark = pytest.mark.heavy

# Without a real vocabulary, every byte is a token.
VOCABULARIES = {
    "Qwen3.5-4B": "qwen35",
    "google-gemma-4-31B-it": "gemma-4",
    "google-gemma-2-2b-it": None,
    "openai-gpt-oss-120b": None,
    "LFM2.5-8B-A1B": None,
    "LFM2-8B-A1B": None,
    "GLM-4.7-Flash": None,
    "Mistral-Small-3.2-24B-Instruct-2506": None,
    "mistralai-Ministral-3-14B-Reasoning-2512": None,
}
SYSTEM = Message("system", [Text(" ".join(f"Rule {n} is to be brief." for n in range(250)))])
THOUGHT = Reasoning("Let me see what the weather is like there. " * 3)


class Quick(scripted.ScriptedRuntime):
    """For any vocabulary. It always writes token 0, which no later prompt has."""

    def forward(self, chunks):
        for chunk in chunks:
            assert chunk.start == len(self._held[chunk.slot])
            self._held[chunk.slot] += [(0, token) for token in chunk.tokens]
        return np.zeros((sum(chunk.rows for chunk in chunks), 8), np.float32)


def user(words):
    return Message("user", [Text(words)])


def call(number):
    asked = ToolCall(f"call{number}abcd", "get", f'{{"city": "Town {number}"}}')
    result = Message("tool", [Text(f"It rains in town {number}. " * 4)], None, asked.id)
    return [Message("assistant", [THOUGHT, asked]), result]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_an_agents_prompts_are_reused_up_to_where_they_part(name):
    source = templates()[name]
    if VOCABULARIES[name]:
        tokenizer = GGUFModel(vocabulary_file(VOCABULARIES[name]), vocab_only=True).tokenizer
    else:
        tokenizer = ByteTokenizer([*control_tokens(source), "<start_of_turn>", "<end_of_turn>"])
    model = Model(source, tokenizer)
    runtime = Quick(10**5, batch_tokens=512, rewinds=False, checkpoint_bytes=10**3)
    info = replace(scripted.engine(runtime, 10**5).info, vocabulary=tokenizer.vocabulary)
    engine, earlier = GenerationEngine(info, runtime, tokenizer), []

    def ask(messages):
        """The share that is reused, and the tokens by which a full-attention model does better."""
        prompt = tokenizer.encode(model.plan(histories.tools(), messages).prompt, False)
        cached = run(engine, greedy(prompt, 3))[0].usage.cached_tokens
        earlier.append(new := array("i", prompt))
        shared = max((common_prefix(new, each, len(new)) for each in earlier[:-1]), default=0)
        return cached / len(prompt), shared - cached

    chat = [SYSTEM, user("What is the weather like in the first two towns that you can think of?")]
    answer = Message("assistant", [THOUGHT, Text("It rains in both.")])
    ask(chat)
    for added in ([], call(1), call(2), [answer, user("And in a third?")], call(3)):
        share, lost = ask(chat := chat + added)
        assert share >= 0.9
        assert lost <= 32
    share, lost = ask([SYSTEM, user("Something else.")])
    assert share >= 0.9
    # Gemma 2 has no turn for the system prompt, so the place is known only once it has been seen.
    if "gemma-2" in name:
        share, lost = ask([SYSTEM, user("A third thing.")])
    assert lost <= 32
