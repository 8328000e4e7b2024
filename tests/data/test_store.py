"""Users' files, from bytes to conversations."""

import base64
import json
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from conf.errors import UserError
from data import rows as rows_module
from data.images import decode_picture
from data.rows import read_rows
from data.store import store_rows
from tests.support.jobs import compose_settings

SETTINGS = compose_settings().data
GOOD = {"instruction": "问", "output": "答"}
IMAGE, QUESTION = {"type": "image"}, {"type": "text", "text": "Q"}


def turns(*pairs, role="role", content="content"):
    return [{role: who, content: what} for who, what in pairs]


@pytest.fixture
def load(tmp_path):
    (tmp_path / "set").mkdir()
    Image.new("RGB", (30, 20)).save(tmp_path / "set" / "a.png")

    def load(content, vision=True, **settings):
        path = tmp_path / "set" / "rows.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        data = SETTINGS.model_copy(update={"path": path} | settings)
        store = store_rows(read_rows(path), data, vision, tmp_path / "store")
        return [store[row] for row in range(store.rows)]

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["[\r\n{0},\r\n{0}\r\n]", "{0}\r\n\r\n{0}\r\n", "{0}\n{0}", "[{0},{0}]"])
def test_containers_and_encodings(load, form, encoding):
    rows = load(form.format(json.dumps(GOOD, ensure_ascii=False)).encode(encoding))
    assert [row.messages for row in rows] == [turns(("user", "问"), ("assistant", "答"))] * 2


_VALUES = st.recursive(st.text() | st.booleans() | st.none(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(
    st.lists(st.dictionaries(st.text(), _VALUES, max_size=3), max_size=5), st.integers(1, 9), st.sampled_from([None, 1])
)
def test_rows_survive_any_read_boundary(tmp_path_factory, rows, read_size, indent):
    path = tmp_path_factory.getbasetemp() / "boundary.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "_READ_CHARACTERS", read_size)
        for text in (json.dumps(rows, indent=indent), "\n".join(json.dumps(row, indent=indent) for row in rows)):
            path.write_text(text)
            assert [row for _, row in read_rows(path)] == rows


EXPECTED = turns(("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2\nI"), ("assistant", "1.50"))
SPOKEN = [("human", "Q1"), ("gpt", "A1"), ("Human", "Q2\nI"), ("GPT", "1.50")]


@pytest.mark.parametrize(
    "row",
    [
        b'{"System": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "input": "I", "output": 1.50}',
        {"system": "S", "tools": "[]", "conversations": turns(*SPOKEN, role="from", content="value")},
        {"system": "beaten", "conversations": turns(("system", "S"), *SPOKEN, role="from", content="value")},
        {"messages": [{"role": "system", "content": [{"type": "text", "text": "S"}]}, *EXPECTED[1:]]},
    ],
)
def test_every_form_gives_the_same_conversation(load, row):
    assert load(row)[0].messages == EXPECTED


@pytest.mark.parametrize(
    ("row", "content"),
    [
        ({"image": "a.png", "conversations": turns(("human", "Q<image>"), ("gpt", "A"))}, [QUESTION, IMAGE]),
        ({"images": ["a.png"] * 2, "instruction": "<image>Q<image>", "output": "A"}, [IMAGE, QUESTION, IMAGE]),
        ({"image": "set\\a.png", "instruction": "Q", "output": "A"}, [IMAGE, QUESTION]),
        (
            {"messages": turns(("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), ("assistant", "A"))},
            [IMAGE],
        ),
    ],
)
def test_images_take_their_places(load, row, content):
    (conversation,) = load(row)
    assert conversation.messages[0]["content"] == content
    assert [picture[1:] for picture in conversation.pictures] == [(20, 30)] * content.count(IMAGE)


@pytest.mark.parametrize(("vision", "extra"), [(False, {}), (True, {"images": []})])
def test_an_image_tag_can_be_plain_text(load, vision, extra):
    assert load(GOOD | {"instruction": "an <image> tag"} | extra, vision)[0].messages[0]["content"] == "an <image> tag"


def test_a_photo_is_measured_and_decoded_upright(load, tmp_path):
    photo, exif = Image.new("RGB", (32, 16)), Image.Exif()
    photo.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # a quarter turn clockwise, which brings the left half to the top
    photo.save(tmp_path / "photo.jpg", exif=exif)
    uri = "data:image/jpeg;base64," + base64.b64encode((tmp_path / "photo.jpg").read_bytes()).decode()
    for row in load([GOOD | {"image": "photo.jpg"}, GOOD | {"image": uri}], image_root=tmp_path):
        image = decode_picture(row.pictures[0])
        assert (row.pictures[0][1:], image.size) == ((32, 16), (16, 32))
        assert image.getpixel((8, 4))[0] > 200 > 50 > image.getpixel((8, 28))[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"instruction": "Q", "output": }', "not valid JSON"),
        ('{"instruction": "Q", "output": "A"', "not valid JSON"),
        pytest.param('{"a": ' + "[" * 100_000, "nested too deeply", id="deep"),
        ('"text"', "must be a JSON object"),
        ({"text": "plain"}, "needs a conversation"),
        ({"instruction": "Q"}, '"output" is missing'),
        (GOOD | {"output": {"a": 1}}, "content part|text was expected"),
        (GOOD | {"output": "\ud83d"}, "not a character"),
        (GOOD | {"history": ["Q"]}, "pairs"),
        (GOOD | {"output": "A" * 5_000_000}, "characters of text"),
        (GOOD | {"history": [["Q", "A"]] * 600}, "1,202 turns"),
        (GOOD | {"tools": '[{"name": "f"}]'}, '"tools" is not supported'),
        ({"messages": turns(("user", "Q"))}, "no assistant turn"),
        ({"messages": turns(("robot", "Q"))}, 'role "robot"'),
        ({"messages": [{"role": "assistant", "content": "A", "weight": 0}]}, "weights"),
        (GOOD | {"instruction": "<image><image>", "image": "a.png"}, "2 <image> tag.* but 1 image"),
        (GOOD | {"instruction": "<image>"}, "1 <image> tag.* but 0 image"),
        (GOOD | {"output": "<image>", "image": "a.png"}, "turn of the assistant"),
        (GOOD | {"image": "b.png"}, "b.png does not exist.*data.image_root"),
        (GOOD | {"image": "rows.json"}, "cannot be read as an image"),
        (GOOD | {"image": "http://127.0.0.1/a.png"}, "URLs are not fetched"),
    ],
)
def test_a_bad_row_is_named(load, row, message):
    lines = [json.dumps(GOOD), "", row if isinstance(row, str) else json.dumps(row), json.dumps(GOOD)]
    with pytest.raises(UserError, match=rf"rows.json, (row 2 \()?line 3\)?: .*({message})"):
        load("\n".join(lines).encode())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"[]", {}, "has no rows"),
        (b'[{"a": 1}', {}, "ends before"),
        (b'[{"a": 1} {"a": 1}]', {}, "comma is missing"),
        (json.dumps(GOOD, ensure_ascii=False).encode("utf-8")[:-4] + b'\xff"}', {}, "not UTF-8"),
        (GOOD, {"format": "openai"}, 'needs the key "messages"'),
        (GOOD | {"image": "a.png"}, {"vision": False}, "reads only text"),
        ([{"text": "a"}] * 30, {}, "row 10 .*\nLater rows were not checked"),
    ],
)
def test_a_bad_file_is_refused(load, content, options, message):
    with pytest.raises(UserError, match=message):
        load(content, **options)


def test_size_limits(load, tmp_path):
    Image.new("1", (10_000, 8_500)).save(tmp_path / "set" / "huge.png")
    with pytest.raises(UserError, match="10000 x 8500"):
        load(GOOD | {"image": "huge.png"})
    (tmp_path / "long.json").write_text('{"a": "' + "x" * (rows_module.MAX_ROW_CHARACTERS + 1))
    with pytest.raises(UserError, match="longer than the limit"):
        list(read_rows(tmp_path / "long.json"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("whole", [True, False])
def test_a_picture_that_was_cut_short_is_found_before_launch(load, tmp_path, name, whole):
    path = tmp_path / "set" / name
    Image.linear_gradient("L").save(path)
    path.write_bytes(path.read_bytes() + b"a trailer" if whole else path.read_bytes()[:-100])
    with nullcontext() if whole else pytest.raises(UserError, match="truncated"):
        assert load(GOOD | {"image": name})[0].pictures[0][1:] == (256, 256)
