"""The pipeline: open, centre, solve, certify, attach derivatives, finish."""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from anypca import _solvers
from anypca._backends import ANY_SIZE, Array, Backend, backend_at, backend_of
from anypca._centring.moments import Moments, MomentsSource, moments_of, sum_batches
from anypca._data import as_source
from anypca._data.base import Source
from anypca._data.batches import BatchSource, opened_batches
from anypca._data.faults import refuse_subnormal
from anypca._data.inputs import is_reader, shards_of
from anypca._data.live import Live, opened_apart
from anypca._data.opened import widened
from anypca._derivative import with_derivatives
from anypca._labels import Names
from anypca._layout import Layout
from anypca._ledger import as_float
from anypca._model import PCAModel, assemble, rank
from anypca._model.arrays import BY_COLUMN
from anypca._options import MAX_SQUARE, NComponents, Options, Whiten
from anypca._solvers.plan import refuse_without_rows
from anypca._solvers.solution import with_fixed_signs


def fit(
    X: Any,
    n_components: NComponents = None,
    *,
    center: bool = True,
    scale: bool = False,
    whiten: Whiten = False,
    eps: float = 0.0,
    sample_weight: Any = None,
    feature_axes: Any = None,
    feature_weight: Any = None,
    missing: str = "raise",
    solver: str = "auto",
    tol: float | None = None,
    seed: int = 0,
    init: PCAModel | None = None,
    device: Any = None,
    progress: bool = False,
) -> PCAModel:
    """Fit a PCA, as accurately as an SVD of the centred data.

    Parameters
    ----------
    X : array of shape (..., n, d), sparse matrix, table, array in a file, or Moments
        Or a Dask array, DataArray, AnnData, DTensor or column of lists. It is never changed.
        Leading axes are independent problems. The fit has derivatives.
    n_components : int, float, "mle", "threshold", "parallel" or None
        A count; a fraction, for the fewest that explain more than that share of the variance;
        Minka's, Gavish and Donoho's or Horn's choice; or None for all.
    center : bool
        Subtract each column's mean. Without it this is a truncated SVD.
    scale : bool
        Divide each column by its standard deviation. A column that is constant, but for rounding in
        its last place, keeps scale 1.
    whiten : bool or "zca"
        Give the scores unit variance; with "zca", in the original coordinates.
    eps : float
        Whitening divides by the root of each variance plus this.
    sample_weight : array of shape (n,), or of the shape of the row axes, optional
        Whole weights equal repeated rows. Weights up to 1 count only in proportion. A row of weight
        0 may hold anything, so a boolean array is a padding mask. Labelled weights are matched with
        labelled rows.
    feature_axes : int, str or tuple of them, optional
        The axes that hold the features. All others hold rows, and one model results.
    feature_weight : array of shape (d,), or of the shape of the feature axes, optional
        Multiplies each column's variance, after any scaling. A column of weight 0 is left out.
    missing : {"raise", "mean", "em"}
        Whether NaN, null and masked cells are refused, take their column's mean, or are
        estimated with the model. It holds for `PCAModel.transform` too.
    solver : {"auto", "covariance", "gram", "krylov", "svd", "randomized"}
        All but "randomized" are exact. "auto" takes the cheapest; ``model.report`` says why.
    tol : float, optional
        The relative residual at which "krylov" and ``missing="em"`` stop; 0 is machine precision.
    seed : int
        Seeds the iterative solvers and "parallel". No global generator is touched.
    init : PCAModel, optional
        A model to start from. It can change the time, and never the answer.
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
    options = Options(n_components, center, scale, whiten, missing, solver, tol, seed, eps=eps)
    options.start, layout = start_of(init), Layout.asked(feature_axes, feature_weight)
    return fit_with(X, options, sample_weight, layout, device, progress)[0]


def start_of(init: Any) -> Array | None:
    if init is None:
        return None
    if not isinstance(init, PCAModel) or init.components.ndim != 2:
        raise TypeError(f"init must be one fitted PCAModel, as anypca.fit returns; got {init!r}.")
    return backend_of(init.components).detach(init._reduced().components)


def fit_with(
    X: Any,
    options: Options,
    weights: Any = None,
    layout: Layout | None = None,
    device: Any = None,
    progress: bool = False,
    resumable: bool = False,
) -> tuple[PCAModel, Moments | None]:
    """Open the input and fit it. If `resumable`, return the moments too, where the fit has them."""
    if isinstance(X, Moments):
        X = _summed_already(X, options, weights is not None or device is not None, layout)
        with X._backend.guard(X.n_features**2, X._destination):
            labels = (X.feature_names, X._table_library)
            return _pipeline(MomentsSource(X), options, X._destination, *labels)[0], X
    if is_reader(X):
        return _fit_stream(X, options, weights, layout, device, progress)
    if shards := shards_of(X, layout):
        if backend_of(shards.local).tracks_gradient(shards.local):
            raise ValueError("A fit of a DTensor has no gradient; detach it, or use nn.Whiten.")
        return fit_with(moments_of(X, weights, options.missing, device, progress, layout), options)
    target = None if device is None else backend_at(device)
    opened, weights, live = opened_apart(X, weights, target, layout)
    backend, destination = opened.backend if live else target or opened.backend, opened.destination
    with backend.guard(math.prod(opened.shape), destination):
        source = as_source(opened, weights, None if live else target, progress)
        labels = (opened.names, opened.table_library)
        return _pipeline(source, options, target or destination, *labels, live, resumable)


def _summed_already(
    moments: Moments, options: Options, has_more: bool, layout: Layout | None
) -> Moments:
    own = moments._layout
    if has_more or options.missing == "em" or (layout and (layout.axes or (own and own.weight))):
        raise ValueError(
            "Moments are already summed: pass sample_weight, feature_axes and device to "
            "Moments.of, feature_weight only once, and give missing='em' the rows themselves."
        )
    return moments._weighed(layout.weight) if layout else moments


def _pipeline(
    source: Source,
    options: Options,
    destination: Backend,
    names: Names | None,
    library: str | None,
    live: Live | None = None,
    resumable: bool = False,
) -> tuple[PCAModel, Moments | None]:
    backend, count, layout = source.backend, source.count, source.facts.layout
    solution = _solvers.solve(source, options, destination if live else None, resumable)
    if destination.flushes_subnormals and source.dtype != backend.wide:
        refuse_subnormal(solution.arrays["column_std"], options.scale)
    axes, tie = solution.arrays["components"], backend.precision(source.dtype).sign_tie
    solution.arrays["components"] = with_fixed_signs(backend_of(axes), axes, tie)
    arrays = solution.arrays
    if destination is not backend or source.dtype != backend.wide or backend.is_remote:
        arrays = {
            name: as_float(destination, x, source.dtype, backend) for name, x in arrays.items()
        }
    if live:
        with nullcontext() if destination.same_place(backend) else destination.guard():
            arrays = with_derivatives(arrays, solution, source, options, destination, live)
    if source.weights is not None and not count.is_known:
        size = backend.xp.maximum(
            backend.xp.round(count.weight),
            backend.xp.sum(backend.cast(source.weights > 0, backend.wide)),
        )
        arrays["size"] = backend.cast(size, source.dtype) * backend.xp.ones_like(
            arrays["leftover_dof"]
        )
    if layout is not None:
        arrays = arrays | {
            name: widened(arrays[name], layout) for name in BY_COLUMN if name in arrays
        }
    fields: dict[str, Any] = {"centered": bool(options.center), "scaled": bool(options.scale)}
    fields |= {"whiten": options.whiten, "missing": options.missing, "report": solution.report}
    fields |= {"n_samples": count.n_samples, "eps": options.eps, "layout": layout}
    if count.is_known:
        fields |= {"divisor": count.dof, "effective_rows": count.effective_rows}
    model = assemble(arrays | fields | {"feature_names": names, "table_library": library})
    if isinstance(options.n_components, str):
        model = model.truncate(rank.by_rule(source, options, solution.arrays))
    if solution.statistics is None:
        return model, None
    is_float32 = source.dtype == backend.xp.float32
    moments = Moments._holding(solution.statistics, backend, is_float32, destination)
    labels: dict[str, Any] = {"feature_names": names, "_table_library": library, "_layout": layout}
    return model, replace(moments, n_features=model.n_features, _grain=source.facts.grain, **labels)


def fit_batches(
    batches: Iterable[Any],
    n_components: NComponents = None,
    *,
    center: bool = True,
    scale: bool = False,
    whiten: Whiten = False,
    eps: float = 0.0,
    sample_weight: Any = None,
    feature_axes: Any = None,
    feature_weight: Any = None,
    missing: str = "raise",
    solver: str = "auto",
    tol: float | None = None,
    seed: int = 0,
    init: PCAModel | None = None,
    device: Any = None,
    progress: bool = False,
) -> PCAModel:
    """Fit the PCA of all the rows in some batches, holding one batch at a time.

    The batches are read once. Over 16,384 columns, and for ``missing="em"`` or ``solver="svd"``,
    they are read several times, so they must be a list or a DataLoader, not a generator.
    Batches and weights are detached: no gradient flows through this fit.

    Parameters
    ----------
    batches : iterable
        Of arrays, sparse matrices or tables with any number of rows, of ``(x, label)`` pairs,
        or of dicts ``{"X": x, "sample_weight": mask}``.
    sample_weight : array, optional
        One weight for each row of all the batches, in their order.
    n_components, center, scale, whiten, eps, feature_axes, feature_weight
        As for `fit`.
    missing, solver, tol, seed, init, device, progress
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
    options = Options(n_components, center, scale, whiten, missing, solver, tol, seed, eps=eps)
    options.start, layout = start_of(init), Layout.asked(feature_axes, feature_weight)
    if hasattr(batches, "shape") and len(batches.shape) < 3:
        raise TypeError("fit_batches takes an iterable of batches; pass one matrix to anypca.fit.")
    return _fit_stream(batches, options, sample_weight, layout, device, progress)[0]


def _fit_stream(
    batches: Iterable[Any],
    options: Options,
    weights: Any,
    layout: Layout | None,
    device: Any,
    progress: bool,
) -> tuple[PCAModel, Moments | None]:
    iterator = iter(batches)
    stream = opened_batches(iterator, weights, layout)
    first = next(stream, None)
    if first is None:
        raise ValueError("The batches hold 0 samples; PCA needs at least 2 rows.")
    opened, width = first.opened, first.opened.shape[1]
    needs_rows = width > MAX_SQUARE or options.missing == "em" or options.solver == "svd"
    if needs_rows and iterator is not batches and not is_reader(batches):
        target = None if device is None else backend_at(device)
        backend, destination = target or opened.backend, target or opened.destination
        with backend.guard(ANY_SIZE, destination):
            source = BatchSource(backend, batches, opened, weights, progress)
            return _pipeline(source, options, destination, opened.names, opened.table_library)
    # What cannot be done is refused before the rest is read.
    options.count(width, width)
    refuse_without_rows(options.solver)
    total = sum_batches(itertools.chain([first], stream), options.missing, device, progress)
    return fit_with(total, options)
