"""The file formats of video and audio, and the damage to them that FFmpeg does not report."""
