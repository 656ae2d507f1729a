"""Traces, metrics and logs. None of them ever holds a prompt, an answer or an image."""
