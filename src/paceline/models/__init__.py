"""Model families, each a file that describes its layers, and the decoder that runs any such description."""
