"""Carries a request through the stages. Start reading at `pipeline.py`."""
