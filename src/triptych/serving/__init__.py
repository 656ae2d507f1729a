"""What every service needs to run: settings, a gRPC server, calls to others."""
