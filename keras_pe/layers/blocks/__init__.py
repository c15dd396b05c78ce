"""The encoder and decoder blocks, their parts, and the stack of them."""
