"""DDP's gradients, averaged on the ring or in the network."""
