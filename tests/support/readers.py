"""Calls a reader on a file that it opens afresh, in this process."""

from triptych.media.audio import AudioFile
from triptych.media.pdf.file import PdfFile
from triptych.media.video.file import VideoFile


def read_video_header(data):
    return VideoFile(data).header()


def read_frames(data, indices):
    return VideoFile(data).frames(indices)


def read_audio_header(data):
    return AudioFile(data).header()


def count_samples(data, rate):
    return AudioFile(data).count_samples(rate)


def read_audio(data, *arguments):
    return AudioFile(data).samples(*arguments)


def render_page(data, number, dpi):
    return PdfFile(data).render(number, dpi)
