"""A fitted model, and what it offers."""

from anypca._model.model import PCAModel, assemble, load

__all__ = ["PCAModel", "assemble", "load"]
