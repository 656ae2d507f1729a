"""Image files, as a browser shows them."""
