"""The file formats of video and sound: what FFmpeg does not check or does not tell about them."""
