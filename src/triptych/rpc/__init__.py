"""What every service needs to serve gRPC and to call other services."""
