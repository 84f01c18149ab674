"""The experiments of the Q-STRONG paper, and a statistical test of each of its claims."""

from qstrong.reproduction.job import Reproduction, reproduce

__all__ = ["Reproduction", "reproduce"]
