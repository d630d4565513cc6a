"""An attached model: its layout, weights, gradients, buffers, optimizer and state dicts."""
