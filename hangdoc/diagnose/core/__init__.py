"""One matcher, one wait-for graph, one divergence, one verdict and one ranking. It names no framework or signature."""
