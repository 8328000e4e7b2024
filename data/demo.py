"""Generated rows that need no download: a picture of a coloured shape, and its caption."""

import base64
import io
import itertools
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

from data.conversation import Kind

ROWS = 4000
SIDE = 64
QUESTION = "Describe the picture."

_COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 220, 50),
    "purple": (160, 60, 200),
    "white": (240, 240, 240),
}
_SHAPES = ("circle", "square", "triangle")


def example(number: int) -> tuple[Image.Image, str]:
    """A picture and its caption. Training sees the numbers below `ROWS`."""
    chance = random.Random(number)
    colour, shape = chance.choice(list(_COLOURS)), chance.choice(_SHAPES)
    left, top, right, bottom = (edge + chance.randint(-2, 2) for edge in (6, 6, SIDE - 7, SIDE - 7))
    shade = tuple(channel + chance.randint(-15, 15) for channel in _COLOURS[colour])
    image = Image.new("RGB", (SIDE, SIDE), (chance.randint(120, 136),) * 3)
    draw = ImageDraw.Draw(image)
    if shape == "triangle":
        draw.polygon([((left + right) // 2, top), (left, bottom), (right, bottom)], fill=shade)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)((left, top, right, bottom), fill=shade)
    return image, f"A {colour} {shape}."


def demo_rows(kind: Kind, vision: bool, numbers: range = range(ROWS)) -> Iterator[dict[str, Any]]:
    """A text model is told in words what the picture holds."""
    for number in numbers:
        if kind == "text":
            yield {"text": _story(random.Random(number))}
            continue
        image, caption = example(number)
        _, colour, shape = caption.rstrip(".").split()
        other = random.Random(number).choice([name for name in _COLOURS if name != colour])
        answers = {
            "chat": {"output": caption},
            "pair": {"chosen": caption, "rejected": caption.replace(colour, other)},
            "prompt": {"answer": colour},
        }
        row = {"instruction": "Colour?" if kind == "prompt" else QUESTION} | answers[kind]
        if vision:
            image.save(png := io.BytesIO(), "PNG", compress_level=1)
            row["image"] = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        else:
            row["input"] = f"{shape}, {colour}"
        yield row


def _story(chance: random.Random) -> str:
    """One shape, in colour after colour."""
    shape, colours = chance.choice(_SHAPES), itertools.cycle(_COLOURS)
    first = chance.randrange(len(_COLOURS))
    return "".join(
        f"A {colour} {shape}." for colour in itertools.islice(colours, first, first + chance.randint(20, 60))
    )
