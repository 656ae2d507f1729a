"""The gateway: builds prompts, calls the stages and streams text. It needs no torch."""
