"""What a compressed cache is: scheme, layer geometry, key statistics, page layout and byte accounting."""
