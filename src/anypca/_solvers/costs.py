"""Estimates of work, in float32 operations of a large matrix product.

The numbers below were fitted to the timings of `benchmarks/sweep.py` on two cores.
"""

import math
from typing import Any, NamedTuple

from anypca._backends import Costs
from anypca._solvers.eigenpairs import Wanted

#: Flat spectra take Krylov longer than estimated, so it has to win by this factor.
KRYLOV_MARGIN = 1.25
BLOCKS = (4, 8, 16, 32, 64, 128)

#: Krylov steps before the first pair converges, in float32 and float64, and vectors for each pair.
_FIRST_STEPS, _VECTORS_PER_PAIR = (5, 9), 3
#: Further steps on white noise, over the cube root of the size.
_NOISE_STEPS = (2.3, 3.3)
#: Small calls in a Krylov step, and in a pass over the data.
_STEP_CALLS, _PASS_CALLS = 50, 35
#: Reads of memory for a cell that is changed, one in a pair of thin products, and one in a matrix.
_CHANGE, _THIN_READ, _FORMED_READ = 0.8, 0.55, 0.4
#: Operations for each dense cell and vector of a thin product, and of an orthogonalisation.
_THIN_WORK, _ORTHOGONAL_WORK = 3.2, 14
#: Reads of a vector, as it is scaled, centred and widened around its product with the data.
_VECTOR_READS = 5
#: Operations for a sparse cell: in a pass, and for each vector.
_SPARSE_PASS, _SPARSE_VECTOR = 300, 26
#: And for a pair of them in a line of mean length. Columns differ in length more than rows do.
_SPARSE_PAIR = {"covariance": 900.0, "gram": 3000.0}
#: Counts and text have flat floors, on which Krylov takes so many times its usual steps.
_SPARSE_FLATNESS = 1.3
#: Reads of memory for a cell of a sparse matrix's dense runs.
_DENSIFYING = 6
#: A decomposition's cubic work, and the factor for float64.
_EIGH_WORK, _EIGH_DOUBLE = 8.0, 1.45
#: Its share for the values alone, for each share of the vectors, and at the most.
_VALUES_SHARE, _VECTORS_SHARE, _FULL_SHARE = 0.42, 1.2, 0.9
#: On a GPU, one part in so many of a decomposition is products. Up to the size, the host is faster.
_EIGH_PRODUCTS, _HOST_PARITY = 8, 512
#: Subspace iteration's products, rounds and small calls, and the cubic work of a stack's proof.
_SUBSPACE_PRODUCTS, _SUBSPACE_ROUNDS, _SUBSPACE_CALLS, _SQUARING_WORK = 12, 2.5, 200, 8
#: The reads of each cell, and the small calls, that a proposal adds to a direct solver.
_PROPOSAL_READS, _PROPOSAL_CALLS = {"covariance": 4, "gram": 0}, 100
#: Passes over a square matrix between its forming and its decomposition.
_SQUARE_PASSES = 8
#: Steps of conjugate gradients for a derivative, in float32 and float64.
_DERIVATIVE_STEPS = (25, 50)


class Operator(NamedTuple):
    """A symmetric matrix, and the cost of applying it to a block of vectors."""

    size: int
    per_pass: float
    per_vector: float
    double: bool
    costs: Costs

    def step_cost(self, block: int, basis: float) -> float:
        """One product, and its orthogonalisation against `basis` vectors."""
        cells = self.size * (basis + 3 * block)
        reading = cells * _CHANGE * self.costs.stream * (1 + self.double)
        arithmetic = block * (self.per_vector + _ORTHOGONAL_WORK * cells)
        work = arithmetic * work_factor(self.double, self.costs)
        return self.per_pass + reading + work + _STEP_CALLS * self.costs.call

    def steps(self, count: float, block: int) -> float:
        """Krylov steps on a spectrum that decays as real data does."""
        return _FIRST_STEPS[self.double] + (_VECTORS_PER_PAIR * count + 4) / block

    def steps_on_noise(self, count: float, block: int) -> float:
        """Krylov steps at the edge of white noise, whose gaps shrink as the size to the -2/3."""
        return float(self.steps(count, block) + _NOISE_STEPS[self.double] * self.size ** (1 / 3))

    def krylov_cost(self, count: float, block: int) -> float:
        steps = self.steps(count, block)
        checks = 2 * eigh_cost(int(steps * block), int(count), self.double, self.costs)
        return steps * self.step_cost(block, steps * block / 2) + checks

    def best_block(self, count: float) -> int:
        return min(BLOCKS, key=lambda block: self.krylov_cost(count, block))


def likely_count(wanted: Wanted, size: int) -> int:
    """Guess how many components a fraction will need; the first Krylov steps correct it."""
    return wanted.at_most if wanted.fraction is None else max(1, int(size**wanted.fraction / 8))


def work_factor(double: bool, costs: Costs) -> float:
    """Return what an operation of a product costs."""
    return costs.double if double else 1.0


def eigh_cost(size: int, count: int, double: bool, costs: Costs, matrices: int = 1) -> float:
    """Estimate a direct decomposition for `count` eigenvectors."""
    share = min(_FULL_SHARE, _VALUES_SHARE + _VECTORS_SHARE * count / size)
    if costs.eigen_row:  # A GPU finds all vectors. A part of that work is products.
        share = _FULL_SHARE * (1 + work_factor(double, costs) / _EIGH_PRODUCTS)
    work = share * (_EIGH_WORK * size + 2 * costs.eigen) * size**2 * (_EIGH_DOUBLE if double else 1)
    if not costs.eigen_row:
        return matrices * work
    if matrices == 1:
        return work + size * costs.eigen_row * min(1, size / _HOST_PARITY)
    in_turn = 1 + (matrices - 1) / (costs.together if size <= costs.together_size else 1)
    return in_turn * (work + size * costs.eigen_row)


def subspace_block(count: int) -> int:
    """Return the rows to iterate on. The spare ones set the gap that the filter works with."""
    return count + max(5, min(count, 16 + count // 2))


def proposed_count(count: int) -> int:
    """Return the axes to propose. The spare ones must end clearly under the last one wanted."""
    return count + max(8, count // 8)


def subspace_cost(size: int, count: int, double: bool, costs: Costs, matrices: int) -> float:
    """Estimate subspace iteration on formed matrices; infinite where the block is too wide."""
    block = subspace_block(count)
    if 3 * block > size:
        return math.inf
    products = _SUBSPACE_PRODUCTS * _THIN_WORK * block * size**2
    proof = size**3 * (_SQUARING_WORK if matrices > 1 else 1)
    rotations = _SUBSPACE_ROUNDS * eigh_cost(block, block, double, costs, matrices)
    work = matrices * (products + proof) * work_factor(double, costs)
    return work + rotations + _SUBSPACE_CALLS * costs.call


def formed(size: int, double: bool, costs: Costs) -> Operator:
    """Describe a matrix held in memory."""
    per_pass = _FORMED_READ * costs.stream * size**2 * (1 + double)
    return Operator(size, per_pass, _THIN_WORK * size**2, double, costs)


def through_data(problem: Any) -> Operator:
    """Describe the scatter matrix, applied by a pass over the data."""
    per_cell, per_vector = _THIN_READ * problem.costs.stream, _THIN_WORK
    if problem.nonzeros is not None:
        per_cell, per_vector = _SPARSE_PASS, _SPARSE_VECTOR
    per_pass = _PASS_CALLS * problem.costs.call + problem.cells * (
        per_cell * (1 + problem.double) + problem.fetches * problem.costs.fetch
    )
    per_vector = problem.cells * per_vector + _VECTOR_READS * problem.costs.stream * problem.width
    return Operator(problem.iterated_size, per_pass, per_vector, problem.double, problem.costs)


def _reading(problem: Any) -> float:
    """Estimate a pass that centres each block."""
    centring = problem.cells * _CHANGE * problem.costs.stream * (1 + problem.double)
    return float(through_data(problem).per_pass + centring)


def saved_by_proposal(problem: Any, solver: str) -> float:
    """Estimate what a float16 product, and the pass that judges it, save on a float32 product."""
    costs, size = problem.costs, problem.rows if solver == "gram" else problem.width
    count = proposed_count(problem.wanted.at_most)
    # Data that is fetched would be fetched twice more.
    unfit = problem.nonzeros is not None or problem.fetches or problem.matrices > 1
    if (
        unfit
        or problem.differentiated
        or problem.wanted.fraction
        or 4 * count > min(problem.rows, problem.width)
    ):
        return 0.0
    per_cell = size * (1 - costs.half) - _THIN_WORK * count - _PROPOSAL_READS[solver] * costs.stream
    return float(max(0.0, problem.cells * per_cell - _PROPOSAL_CALLS * costs.call))


def direct(problem: Any, solver: str) -> float:
    """Estimate forming the covariance or the Gram matrix, and decomposing it."""
    n, d, double, costs = problem.rows, problem.width, problem.double, problem.costs
    size, length, passes = (n, d, 3) if solver == "gram" else (d, n, 1)
    # Sparse data is multiplied in the widest float, and on a GPU as dense runs of rows.
    wide = double or problem.nonzeros is not None
    product = float(length) * size**2 * work_factor(wide, costs)
    if problem.nonzeros is not None and problem.multiplies_sparse:
        product = min(product, _SPARSE_PAIR[solver] * problem.nonzeros**2 / length)
    elif problem.nonzeros is not None:
        product += _DENSIFYING * costs.stream * n * d
    count = min(
        size, problem.wanted.at_most if problem.wanted.fraction is None else max(1, size // 4)
    )
    decomposition = eigh_cost(size, size if problem.differentiated else count, double, costs)
    if not problem.differentiated:
        matrix = formed(size, double, costs)
        decomposition = min(decomposition, matrix.krylov_cost(count, matrix.best_block(count)))
        if costs.eigen_row:
            decomposition = min(decomposition, subspace_cost(size, count, double, costs, 1))
    reading = passes * _reading(problem) + _SQUARE_PASSES * costs.stream * size**2
    saved = saved_by_proposal(problem, solver) if problem.can_narrow else 0.0
    return float(product + reading + decomposition - saved)


def krylov(problem: Any, count: int) -> float:
    operator = through_data(problem)
    steps = _DERIVATIVE_STEPS[problem.double] * problem.differentiated
    finding = operator.krylov_cost(count, operator.best_block(count))
    finding *= 1 if problem.nonzeros is None else _SPARSE_FLATNESS
    return float(_reading(problem) + finding + steps * operator.step_cost(count, count))
