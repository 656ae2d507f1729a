"""OpenAI's dialect: its chat requests, responses and errors."""
