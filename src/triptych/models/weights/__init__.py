"""What loading weights takes beyond `from_pretrained`: adapters, quantisation and memory."""
