import pytest

from backends.engine.loops import LoopDetector

START = "Okay, let me work this out from the beginning.\n\n"
DOUBT = "Wait, maybe it is Somalia. No, I had that one already. Let me think again. "
CODE = "```python\n# Try the next one.\nprint('Is it this one? No.')\n```\n"
PARAGRAPHS = "".join(
    f"Could it be number {n}? No, that fails the second test.\n\n" for n in range(30)
)


def hanoi(disks, source="A", target="C", spare="B"):
    if not disks:
        return ""
    move = f"Move disk {disks} from peg {source} to peg {target}.\n"
    return hanoi(disks - 1, source, spare, target) + move + hanoi(disks - 1, spare, target, source)


LOOPS = {
    "sentences": DOUBT * 12,
    "one-word": "Hmm. " * 160,
    "stuck-word": "The mayor was" + " Karl" * 130,
    "lines": "So x = 3.\nBut then x = 4.\n" * 30,
    "long-passage": PARAGRAPHS * 5,
    "prose-and-code": f"That is wrong. I will write it again.\n{CODE}" * 9,
    "after-code": CODE + DOUBT * 12,
    "in-a-list-item": "- " + DOUBT * 12,
    "chinese": "等等，让我再想一想。也许不对。" * 20,
}
HONEST = {
    "checked-three-times": PARAGRAPHS * 3,
    "counting": "".join(f"Is {n} a factor? No, so I try the next one. " for n in range(300)),
    "hanoi": hanoi(9),
    "table": "| Not started yet. | No owner. |\n" * 200,
    "table-without-edges": "Not started yet. | No owner.\n" * 200,
    "csv": "none,unknown,0.0,n/a\n" * 200,
    "list": "- Knit one. Purl two.\n" * 200,
    "numbered-list": "1. Knit one. Purl two.\n" * 200,
    "matrix": "[0, 0, 0, 0, 0, 0],\n" * 200,
    "numpy-row": "0. " * 1000,
    "decimal": "0." + "142857" * 500,
    "codons": "CAG " * 300,
    "letters": "ab" * 1000,
    "asked-for-word": "talk " * 200,
    "rule": "=" * 3000,
    "fenced-code": "```\n" + "say Hello there.\n" * 200,
    "fenced-line": "```\n" + "Lorem ipsum dolor. " * 200,
    "bare-code": 'turtle.forward(10)\nprint("Go on.")\n' * 200,
    "indented-code": "    step()  # Once more.\n" * 200,
    "strings": '["' + 'Not done yet.", "' * 200,
    "asked-for": "I will not talk in class.\n" * 100,
    "asked-for-on-one-line": "I will not talk in class. " * 100,
}


def first_loop(text):
    detector = LoopDetector(lambda: 'Write "i will not talk in class" 100 times')
    data = (START + text).encode()
    return next((end for end in range(0, len(data), 7) if detector.is_looping(data[:end])), None)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_noticed(name):
    assert first_loop(LOOPS[name])


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_is_not_a_loop(name):
    assert first_loop(HONEST[name]) is None
