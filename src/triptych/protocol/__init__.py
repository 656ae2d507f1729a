"""Checks protobuf messages, and converts them to and from our own types."""
