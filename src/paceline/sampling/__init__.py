"""Turns logits into tokens and tokens into text: sampling settings, grammars, logprobs and stop conditions."""
