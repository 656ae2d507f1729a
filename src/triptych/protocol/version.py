"""The version of all that a gateway and its workers must do alike."""

# Raise it when they would read a file to other pixels, or take a message to mean something else.
PROTOCOL_VERSION = 2
