"""Plain data: everything that a diagnosis may use. A field that could not be read is None or empty."""
