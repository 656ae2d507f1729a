"""Anthropic's dialect: its Messages API and its errors."""
