"""The child processes in which PDFs, video and audio are read."""
