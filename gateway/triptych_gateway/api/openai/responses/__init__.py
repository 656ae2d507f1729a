"""OpenAI's Responses API, without the state that OpenAI keeps between requests."""
