"""Optimizers that update only the touched rows of embedding tables, all tables in one kernel."""

from jagfuse.training._clip import clip_grad_norm_
from jagfuse.training._rules import SGD, Adagrad, RowWiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "RowWiseAdagrad", "SparseAdam", "clip_grad_norm_"]
