"""Photographs for tests, from scikit-image's freely licensed ones."""

import base64
import io

from PIL import Image
from skimage import data

from triptych.media.image.decoding import read_page_headers


def photo(name="astronaut", size=(120, 90)):
    picture = Image.fromarray(getattr(data, name)())
    return picture.resize(size) if size else picture


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(picture):
    return "data:image/png;base64," + base64.b64encode(saved(picture)).decode()


def read_header(file, limits):
    _, [(_, header)] = read_page_headers(file, limits, "")
    return header


def upright_size(file, limits):
    return read_header(file, limits).size
