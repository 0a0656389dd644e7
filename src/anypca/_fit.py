"""The pipeline: check, source, solve, sign, model, rank."""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from anypca import _rank, _solvers
from anypca._backends import Backend, DType, backend_at
from anypca._labels import Names
from anypca._model import PCAModel, assemble
from anypca._centring.moments import MAX_SQUARE, Moments, MomentsSource, sum_batches
from anypca._options import NComponents, Options, Whiten
from anypca._solvers import batched
from anypca._solvers.solution import ARRAYS, Solution
from anypca._data import as_source
from anypca._data.base import Source
from anypca._data.batches import BatchSource, open_batch, weighted_batches
from anypca._data.inputs import moved, open_input, refuse_non_matrix


def fit(
    X: Any,
    n_components: NComponents = None,
    *,
    center: bool = True,
    scale: bool = False,
    whiten: Whiten = False,
    sample_weight: Any = None,
    missing: str = "raise",
    solver: str = "auto",
    tol: float | None = None,
    seed: int = 0,
    device: Any = None,
    progress: bool = False,
) -> PCAModel:
    """Fit a PCA, as accurately as an SVD of the centred data.

    Parameters
    ----------
    X : array of shape (..., n, d), sparse matrix, table, HDF5, zarr or Dask array, or Moments
        It is never changed. Leading axes are independent problems. Gradients flow through the fit.
    n_components : int, float, "mle", "threshold" or None
        A count; a fraction, for the fewest that explain more than that share of the variance;
        Minka's or Gavish and Donoho's choice; or None for all.
    center : bool
        Subtract each column's mean. Without it this is a truncated SVD.
    scale : bool
        Divide each column by its standard deviation. A column that is constant, but for rounding in
        its last place, keeps scale 1.
    whiten : bool or "zca"
        Give the scores unit variance; with "zca", in the original coordinates.
    sample_weight : array of shape (n,), optional
        Whole weights equal repeated rows. Weights up to 1 count only in proportion. A row of weight
        0 may hold anything. A pandas series is matched with a table's rows by label.
    missing : {"raise", "mean", "em"}
        Whether NaN, null and masked cells are refused, take their column's mean, or are
        estimated with the model. It holds for `PCAModel.transform` too.
    solver : {"auto", "covariance", "gram", "krylov", "svd", "randomized"}
        All but "randomized" are exact. "auto" takes the cheapest; ``model.report`` says why.
    tol : float, optional
        The relative residual at which "krylov" and ``missing="em"`` stop; 0 is machine precision.
    seed : int
        Seeds the iterative solvers. No global generator is touched.
    device : array, torch device or its name, or CuPy device, optional
        Compute and keep the model there. Host data is sent a block at a time.
    progress : bool
        Show a progress bar for each pass over the data.

    Returns
    -------
    PCAModel
        In the library and on the device of `X`. It is float32 for float32 and half precision, and
        otherwise of the widest float.

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> model = anypca.fit(load_iris().data, 0.95)
    >>> model.explained_variance_ratio.round(3)
    array([0.925, 0.053])
    """
    options = Options(n_components, center, scale, whiten, missing, solver, tol, seed)
    return fit_with(X, options, sample_weight, device, progress)[0]


def fit_with(
    X: Any,
    options: Options,
    weights: Any = None,
    device: Any = None,
    progress: bool = False,
    resumable: bool = False,
) -> tuple[PCAModel, Moments | None]:
    """Do the work of `fit`. If `resumable`, return the moments too, where the fit formed them."""
    if isinstance(X, Moments):
        if weights is not None or device is not None or options.missing == "em":
            raise ValueError(
                "Moments are already summed: pass sample_weight and device to Moments.of, and "
                "give missing='em' the rows themselves."
            )
        summed = MomentsSource(X)
        return _fit_source(summed, options, summed.home, summed.table_library), X
    given, target = open_input(X), None if device is None else backend_at(device)
    be, home = target or given.be, target or given.home
    if given.kind == "array" and (given.data.ndim > 2 or given.be.tracks_gradient(given.data)):
        with be.guard(math.prod(given.data.shape)):
            data = moved(given, be)
            solution, found_on = batched.solve(be, data, weights, options)
            dtype = found_on.xp.float32 if be.is_single(data.dtype) else found_on.wide
            return _model(solution, options, found_on, dtype, home), None
    with be.guard() if weights is not None or target else nullcontext():
        source = as_source(given, weights, target)
    source.progress, source.resumable = progress, resumable
    model = _fit_source(source, options, home, given.table_library)
    if source.summed is None:
        return model, None
    single = source.dtype == be.xp.float32
    labels = (source.names, given.table_library)
    return model, Moments._holding(source.summed, single, home, *labels, source.grain)


def _fit_source(source: Source, options: Options, home: Backend, library: str | None) -> PCAModel:
    with source.be.guard(source.local_cells):
        solution = _solvers.solve(source, options)
        return _model(solution, options, source.be, source.dtype, home, source.names, library)


def _model(
    solution: Solution,
    options: Options,
    be: Backend,
    dtype: DType,
    home: Backend,
    names: Names | None = None,
    library: str | None = None,
) -> PCAModel:
    fields = solution._asdict() | {name: be.cast(getattr(solution, name), dtype) for name in ARRAYS}
    fields["components"] = _rank.with_fixed_signs(
        be, fields["components"], be.precision(dtype).sign_tie
    )
    if home is not be:
        fields |= {name: home.adopt(fields[name], be) for name in ARRAYS}
    fields |= {"centered": bool(options.center), "scaled": bool(options.scale)}
    fields |= {"whiten": options.whiten, "missing": options.missing}
    fields |= {"feature_names": names, "table_library": library}
    model = assemble(fields)
    if not isinstance(options.n_components, str):
        return model
    deviations = be.cast(be.detach(solution.deviations), be.wide)
    if options.n_components == "mle":
        return model.truncate(_rank.minka(be, deviations, model.n_samples))
    varying = int(be.xp.count_nonzero(solution.column_std)) if options.center else model.n_features
    return model.truncate(
        _rank.gavish_donoho(be, deviations, model.n_samples - model.centered, varying)
    )


def fit_batches(
    batches: Iterable[Any],
    n_components: NComponents = None,
    *,
    center: bool = True,
    scale: bool = False,
    whiten: Whiten = False,
    sample_weight: Any = None,
    missing: str = "raise",
    solver: str = "auto",
    tol: float | None = None,
    seed: int = 0,
    device: Any = None,
    progress: bool = False,
) -> PCAModel:
    """Fit the PCA of all the rows in some batches, holding one batch at a time.

    The batches are read once. Over 16,384 columns, and for ``missing="em"`` or ``solver="svd"``,
    they are read several times, so they must be a list or a DataLoader, not a generator.

    Parameters
    ----------
    batches : iterable
        Of arrays, sparse matrices or tables with any number of rows, or of ``(x, label)`` pairs.
    sample_weight : array, optional
        One weight for each row of all the batches, in their order.
    n_components, center, scale, whiten, missing, solver, tol, seed, device, progress
        As for `fit`.

    Returns
    -------
    PCAModel

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X = load_iris().data
    >>> anypca.fit_batches((X[i : i + 7] for i in range(0, 150, 7)), 2).explained_variance.round(3)
    array([4.228, 0.243])
    """
    options = Options(n_components, center, scale, whiten, missing, solver, tol, seed)
    if hasattr(batches, "shape") and len(batches.shape) < 3:
        raise TypeError("fit_batches takes an iterable of batches; pass one matrix to anypca.fit.")
    iterator = iter(batches)
    stream = weighted_batches(iterator, sample_weight)
    first = next(stream, None)
    if first is None:
        raise ValueError("The batches hold 0 samples; PCA needs at least 2 rows.")
    given = open_batch(first[0])
    refuse_non_matrix(given.data.shape)
    width = given.data.shape[1]
    if iterator is not batches and (width > MAX_SQUARE or missing == "em" or solver == "svd"):
        target = None if device is None else backend_at(device)
        source = BatchSource(target or given.be, batches, given, sample_weight)
        source.progress = progress
        return _fit_source(source, options, target or given.home, given.table_library)
    options.count(width, width)  # Refuse too many components before reading the rest.
    total = sum_batches(itertools.chain([first], stream), missing, device, progress)
    return fit_with(total, options)[0]
