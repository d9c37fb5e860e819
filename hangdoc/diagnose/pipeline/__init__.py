"""The order: from a snapshot to its verdict and findings, and to what a watch needs."""
