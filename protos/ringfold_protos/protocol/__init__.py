"""What the coordinator and the workers say to each other, as dataclasses and over gRPC."""
