"""The gRPC and HTTP APIs. They only translate, to and from the one internal request."""
