"""The update: loss, backward, clipping, optimiser and targets."""
