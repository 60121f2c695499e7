"""Store transitions and draw batches from them."""

from rlkit.data.batching import minibatches

__all__ = ["minibatches"]
