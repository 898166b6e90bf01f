"""Local and S3 locations, output that appears whole, locks and checksums."""
