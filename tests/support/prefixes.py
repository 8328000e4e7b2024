"""Jobs whose samples start alike."""

import json
import shutil

from models import stage


def seeing_sharing(work, plan, mesh):
    found, share = [], stage.share_prefixes
    stage.share_prefixes = lambda *given: found.append(share(*given)) or found[-1]
    result = work(plan, mesh)
    assert any(prefixes for _, prefixes in found)
    return result


def with_openings(corpus, folder):
    """All questions get one of two openings, which part halfway."""
    rows = [json.loads(line) for line in corpus.read_text().splitlines()]
    for number, row in enumerate(rows):
        row["messages"][0]["content"].insert(0, {"type": "text", "text": "012345" + "67"[number % 2] * 3})
    path = shutil.copytree(corpus.parent, folder) / corpus.name
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
