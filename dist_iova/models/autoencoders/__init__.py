"""The published autoencoders that IOVA-CF is compared with."""
