"""Measures videos and sounds for a model. `readers` opens their files."""
