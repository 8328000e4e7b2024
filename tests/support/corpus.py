"""A data file whose steps hold the cases that break parallel trainers. `test_parity` checks that they do."""

import json
import random

import numpy as np
from PIL import Image

ROWS_A_STEP = 6
MAX_LENGTH = 112
SIZES = {"wide": (32, 16), "tall": (16, 32), "square": (20, 20)}
_DROPPED = (130, 4, [])

# Each row as the lengths of its question and answer, and its pictures.
STEPS = [
    # Ranks need different numbers of packs. One row has two pictures.
    [(80, 18, []), (30, 22, []), (25, 25, []), (3, 14, ["wide", "tall"]), (20, 30, []), (10, 40, [])],
    # One picture in the whole step, and one row is cut.
    [(5, 3, ["square"]), (9, 150, []), (2, 1, []), (11, 7, []), (4, 9, []), (6, 2, [])],
    # No picture anywhere, and all but one row lose their labels.
    [_DROPPED, _DROPPED, (7, 12, []), _DROPPED, _DROPPED, _DROPPED],
    # Fewer rows than ranks.
    [(4, 6, ["tall"])],
]


def write_corpus(folder, vision):
    chance = random.Random(0)
    for name, (width, height) in SIZES.items():
        noise = np.random.RandomState(width).randint(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{name}.png")

    def text(length):
        return "".join(chance.choices("0123456789", k=length))  # one token each

    rows = []
    for question, answer, pictures in (row for step in STEPS for row in step):
        content = [{"type": "text", "text": text(question)}]
        for index, picture in enumerate(pictures if vision else []):
            content.insert(2 * index, {"type": "image", "image": f"{picture}.png"})
        messages = [{"role": "user", "content": content}, {"role": "assistant", "content": text(answer)}]
        if question == 11:
            messages += [{"role": "user", "content": text(3)}, {"role": "assistant", "content": text(5)}]
        rows.append({"messages": messages})
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
