"""Intrinsic dimension estimation from the quantum metric of a fitted Hamiltonian."""

from qstrong.dimension.estimator import IntrinsicDimension

__all__ = ["IntrinsicDimension"]
