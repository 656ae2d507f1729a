"""Moves tensors between workers: tickets and leases over gRPC, the bytes by NIXL."""
