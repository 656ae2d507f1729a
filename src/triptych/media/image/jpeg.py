"""What it takes to read the slightly damaged JPEGs that browsers show, and Pillow refuses."""

import io
import re

from PIL import Image, JpegImagePlugin

READER = "BARE_JPEG"
START, END, START_OF_SCAN = b"\xff\xd8\xff", b"\xff\xd9", b"\xff\xda"
# Made-up image data, after each of the eight restart markers that a decoder may be awaiting.
FILLER = b"".join(bytes([*range(0, 255, 5), 0xFF, 0xD0 + marker % 8]) for marker in range(9))
COEFFICIENTS = 64  # of each component in a block


class BareJpeg(JpegImagePlugin.JpegImageFile):
    """Pillow's JPEG reader, less its search for a print resolution and for further images.

    We need neither, and damage to either block would keep the file from opening.
    """

    def _read_dpi_from_exif(self) -> None:
        pass


Image.register_open(READER, BareJpeg, lambda beginning: beginning.startswith(START))


def lacks_scans(data: bytes) -> bool:
    """Whether a progressive JPEG stops before its last scans, and so would only look blurred."""
    file = io.BytesIO(data)
    image = BareJpeg(file)
    if not image.info.get("progressive"):
        return False
    first_scan = data.rindex(START_OF_SCAN, 0, file.tell())  # a thumbnail's scans come before it
    finished = 0
    for scan in re.compile(START_OF_SCAN).finditer(data, first_scan):
        length = int.from_bytes(data[scan.end() : scan.end() + 2])
        match list(data[scan.end() : scan.end() + min(length, 14)]):
            case [_, _, components, *_, first, last, bits] if bits & 0xF == 0:  # the lowest bit
                finished += components * (last - first + 1)
    return finished < COEFFICIENTS * len(image.getbands())
