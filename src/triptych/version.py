"""The release, as in pyproject.toml. A checkout that is not installed has no metadata to ask."""

VERSION = "0.2.0"
