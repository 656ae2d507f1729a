"""What runs the language model behind PrefillService and DecodeService."""
