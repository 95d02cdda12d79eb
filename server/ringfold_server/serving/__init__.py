"""What stands between the network and the state machines: tokens, TLS, gRPC and the clock."""
