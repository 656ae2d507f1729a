"""OpenAI's Responses API, without stored responses or conversations."""
