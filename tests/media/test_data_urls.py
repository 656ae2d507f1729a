"""data: URLs, however they are written."""

import base64
import textwrap
import tracemalloc
from urllib.parse import quote_from_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pictures import photo, saved
from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media import data_urls
from triptych.media.sources import file_bytes
from triptych.settings import MediaSettings

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PIECE_SIZES = st.integers(3, 12)


def decode(url, piece_characters=2**16):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_urls, "PIECE_CHARACTERS", piece_characters)
        return b"".join(data_urls.decode_data_url(url))


async def test_data_urls_as_people_write_them():
    data = saved(photo(size=(64, 40))) + b"\0"
    standard = base64.b64encode(data).decode()
    for url in [
        f"data:image/jpeg;base64,{standard}",
        f"DATA:;charset=utf-8;BASE64,{textwrap.fill(standard)}\n",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:image/png;base64,{standard.replace('+', '%2B')}",
        f" data:image/png; base64 ,\f{standard}#top",
        f"data:image/png;name=base64.png,{quote_from_bytes(data)}",
    ]:
        assert await file_bytes(pb.Image(url=url), MediaSettings()) == data


@SEEDED
@given(st.binary(max_size=40), st.booleans(), st.randoms(use_true_random=False), PIECE_SIZES)
def test_any_way_of_writing_any_bytes_gives_them_back(data, is_base64, random, piece):
    if is_base64:
        encoded = random.choice([base64.b64encode, base64.urlsafe_b64encode])(data)
        encoded = random.choice([encoded, encoded.rstrip(b"=")])
        content = b"".join(random.choice([b"", b"", b" ", b"\r\n"]) + bytes([at]) for at in encoded)
    else:
        content = data
    spellings = [
        [f"%{at:02x}", f"%{at:02X}", quote_from_bytes(bytes([at]), "+/= ")] for at in content
    ]
    header = "data:image/png;base64," if is_base64 else "data:,"
    assert decode(header + "".join(map(random.choice, spellings)), piece) == data


@SEEDED
@given(st.sampled_from(["data:", "data:,", "data:;base64,"]), st.text("QU=%3Dd #,é"), PIECE_SIZES)
def test_any_text_is_read_or_refused_wherever_the_pieces_end(header, content, piece):
    def outcome(piece_characters):
        try:
            return decode(header + content, piece_characters)
        except InvalidRequest as error:
            return str(error)

    assert outcome(piece) == outcome(2**16)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:;base64,QQ==QQ==", "not valid base64"),
        ("data:;base64,QUFBQ", "not valid base64"),
        ("data:;base64,b'QQ=='", "Python's b'"),
        ("data:image/png;base64QQ==", "no comma"),
    ],
)
def test_a_bad_one_is_named(url, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode(url)


async def test_percent_escapes_take_little_more_memory_than_the_url():
    image = pb.Image(url="data:," + "%89" * 300_000)
    tracemalloc.start()
    try:
        assert await file_bytes(image, MediaSettings()) == b"\x89" * 300_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(image.url)
