"""Chooses the worker for each stage of a request, by cache, load and broken links."""
