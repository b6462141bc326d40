"""Turns the images in a decision's input into marks, which its evidence then has as text."""

from gateway.chat.conversation import Image, Message, Text
from gateway.constraints import budget
from gateway.inference.images.local import PromptImages
from gateway.inference.preparation import Prepare
from schemas.decision_input import Item, Part, text_of


async def with_marks(images: PromptImages, items: list[Item], prepare: Prepare) -> list[Item]:
    messages: dict[int, Message] = await prepare(lambda: _with_images(items))
    marked = list(items)
    for at, message in zip(messages, await images.with_marks([*messages.values()]), strict=True):
        parts = [Part(type="input_text", text=p.text) for p in message.parts if isinstance(p, Text)]
        marked[at] = items[at].model_copy(update={_field(items[at]): parts})
    return marked


def _with_images(items: list[Item]) -> dict[int, Message]:
    """By their positions."""
    messages = {}
    for position, item in enumerate(budget.each(items)):
        given: list[Part] = getattr(item, field := _field(item))
        if any(part.type == "input_image" for part in given):
            parts = [_part(p, f"input[{position}].{field}[{at}]") for at, p in enumerate(given)]
            messages[position] = Message("tool" if field == "output" else "user", [*parts])
    return messages


def _field(item: Item) -> str:
    return "output" if item.type.endswith("_output") else "content"


def _part(part: Part, param: str) -> Text | Image:
    if part.type == "input_image":
        return Image(param, part.image_url or "", part.file_id or "", part.detail)
    return Text(text_of([part]))
