"""Driving in AlpaSim, as AlpaGym trains on it. Only `simulator` may be imported without gRPC."""
