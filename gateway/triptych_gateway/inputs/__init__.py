"""Turns a request's messages and images into a prepared prompt."""
