"""PyTorch layers that learn from their batches, and a collector of activations."""

from anypca.nn._collect import Collected, collect
from anypca.nn._pca import PCA
from anypca.nn._whiten import Whiten

__all__ = ["PCA", "Collected", "Whiten", "collect"]
