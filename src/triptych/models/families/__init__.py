"""One file for each model family. No other package knows a family's name.

To add one, write its file and list it in `registry.py`.
"""
