"""Remote drafting (SPECTRE): a small model's server drafts for large ones over the network."""
