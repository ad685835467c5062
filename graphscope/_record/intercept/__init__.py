"""Where torch is touched: the mode, the patches, frames, and safe looks at tensors and nodes."""
