"""Estimates of work, in float32 operations of a large matrix product."""

from typing import NamedTuple

from anypca._backends import Costs


class Operator(NamedTuple):
    """A symmetric matrix, and the cost of applying it to a block of vectors."""

    size: int
    per_pass: float
    per_vector: float
    double: bool
    costs: Costs

    def step_cost(self, block: int, basis: float) -> float:
        """One product, and its orthogonalisation against `basis` vectors."""
        orthogonalise = self.size * (basis + 3 * block) * (0.8 * self.costs.stream + 14 * block)
        arithmetic = self.per_vector * block + orthogonalise
        return self.per_pass + arithmetic * (1 + self.double) + 50 * self.costs.call

    def steps(self, count: float, block: int) -> float:
        """Krylov steps on a spectrum that decays as real data does."""
        return (9 if self.double else 5) + (3 * count + 4) / block

    def krylov_cost(self, count: float, block: int) -> float:
        steps = self.steps(count, block)
        checks = 2 * eigh_cost(int(steps * block), int(count), self.double, self.costs)
        return steps * self.step_cost(block, steps * block / 2) + checks

    def best_block(self, count: float) -> int:
        return min((4, 8, 16, 32, 64, 128), key=lambda block: self.krylov_cost(count, block))


def eigh_cost(size: int, count: int, double: bool, costs: Costs) -> float:
    """Estimate a direct decomposition for `count` eigenvectors."""
    subset = min(0.9, 0.42 + 1.2 * count / size)
    return subset * (8.0 * size + 2 * costs.eigen) * size**2 * (1.45 if double else 1.0)


def formed(size: int, double: bool, costs: Costs) -> Operator:
    """Describe a matrix held in memory."""
    return Operator(size, 0.4 * costs.stream * size**2 * (1 + double), 3.2 * size**2, double, costs)


def leading_cost(size: int, count: int, double: bool, costs: Costs) -> float:
    """Estimate the cheaper way to the leading eigenpairs of a matrix held in memory."""
    matrix = formed(size, double, costs)
    krylov = matrix.krylov_cost(count, matrix.best_block(count))
    return min(krylov, eigh_cost(size, count, double, costs))
