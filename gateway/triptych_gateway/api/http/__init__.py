"""The HTTP server, its routes and the web page."""
