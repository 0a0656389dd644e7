"""`PCAModel`: a fitted PCA. The mathematics is in the modules that it calls."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anypca._backends import Array, Backend, backend_at, backend_of, float_bits
from anypca._data.inputs import is_plain_matrix
from anypca._data.weights import divisor_of
from anypca._labels import Names
from anypca._model import analysis, density, storage
from anypca._model.arrays import DERIVATIVES, FACTS, LIVE, ModelArrays
from anypca._model.outliers import Outliers, outliers_of
from anypca._model.projection import Projection
from anypca._model.rows import SMALL_CELLS, RowFunction, component_names, over_rows
from anypca._model.summary import Summary, summarise
from anypca._model.supplementary import correlations_with
from anypca._model.truncation import truncated
from anypca._solvers.solution import ARRAYS, Report


@dataclass(frozen=True, eq=False, repr=False)
class PCAModel(ModelArrays):
    """A fitted PCA, as `anypca.fit` and `anypca.load` return it. It is immutable.

    Its arrays have the library and device of the data. For a stack they have its leading axes too.

    Attributes
    ----------
    components : array of shape (k, d)
        Orthonormal axes, by falling variance. The largest entry of each is positive.
    singular_values, explained_variance, explained_variance_ratio : array of shape (k,)
    noise_variance : array of shape ()
    mean, scale : array of shape (d,)
    n_samples, n_features, n_components : int
    feature_names : tuple or None
        A table's column labels, each of its own type.
    feature_axes, feature_shape, feature_weight
        Where the features lie in the data, and their weights.
    report : Report

    Examples
    --------
    >>> import anypca
    >>> model = anypca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1)
    >>> model.components.round(3)
    array([[0.6, 0.8]])
    >>> model.transform([[6.0, 8.0]]).round(3)
    array([[5.]])
    """

    __module__ = "anypca"

    def __repr__(self) -> str:
        stack = tuple(self.components.shape[:-2])
        return (
            f"PCAModel(n_components={self.n_components}, n_features={self.n_features}, "
            f"n_samples={self.n_samples}, {f'stack={stack}, ' if stack else ''}"
            f"{self.components.dtype}, {backend_of(self.components)})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return storage.plain_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(assemble(storage.from_plain_state(state))))

    def _with(self, **changes: Any) -> "PCAModel":
        """Return the model with these fields. New axes or deviations drop the `DERIVATIVES`."""
        fields = {name: getattr(self, name) for name in ARRAYS + LIVE + FACTS}
        if "components" in changes or "deviations" in changes:
            fields |= dict.fromkeys(DERIVATIVES)
        return assemble(fields | changes)

    def _edited(self, name: str, value: Array) -> "PCAModel":
        """Return the model with these "components", "mean" or "explained_variance"."""
        if name == "components" and value.shape[0] < self.n_components:
            return self.truncate(value.shape[0])._edited(name, value)
        backend, present = backend_of(self.components), getattr(self, name)
        value = value[: self.n_components] if name == "explained_variance" else value
        if value.shape != present.shape:
            raise ValueError(
                f"{name}_ must keep the shape {tuple(present.shape)}. To keep fewer components, "
                "cut components_; for more, fit again."
            )
        with backend.guard():
            if backend.is_traced(value) or backend.all(value == present):
                return self
            value = backend.cast(value * 1, present.dtype)
            if name == "explained_variance":
                return self._with(deviations=backend.xp.sqrt(value))
        if name == "mean":
            return self._with(column_mean=value, centered=True)
        return self._with(components=value)

    def _score_names(self) -> Names | None:
        """Return the names of the columns of `transform`; None if they are the features."""
        return None if self.whiten == "zca" else component_names(self.n_components)

    def transform(self, X: Any, *, out: Any = None, progress: bool = False) -> Any:
        """Project rows on the components.

        Parameters
        ----------
        X : array of shape (..., d), sparse matrix, table, HDF5, zarr or Dask array
            Or anything else that `fit` takes. The model picks its columns of a table by name.
        out : writable array of shape (n, k), optional
            Receives the result block by block: a memory map, HDF5 or zarr array, for instance.
        progress : bool
            Show a progress bar.

        Returns
        -------
        array of shape (..., k), or (..., d) with ``whiten="zca"``
            In the library, device and float dtype of `X`. A table gives a table with the same
            index, a DataArray a DataArray, and a Dask array a lazy one. With `feature_axes`, the
            scores' axis stands in the place of the first of them.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[0.0], [2.0]]).transform([[5.0]])
        array([[4.]])
        """
        if is_plain_matrix(X) and X.size <= SMALL_CELLS and out is None and not progress:
            # Serving a few rows: everything but the product was checked on an earlier call.
            ready = self._prepared.get((X.dtype, X.shape[1]))
            if ready is not None:
                with ready.backend.guard():
                    return ready.transform(X, 0, False)
        columns = self._score_names()
        options: dict[str, Any] = {"out": out, "progress": progress, "invariant": columns is None}
        return over_rows(self, Projection.transform, X, columns, **options)

    def inverse_transform(self, Z: Any, *, out: Any = None, progress: bool = False) -> Any:
        """Rebuild rows from their scores, undoing whitening, scaling and centring.

        Parameters
        ----------
        Z : array of shape (..., k), or (..., d) with ``whiten="zca"``
        out, progress
            As for `transform`.

        Returns
        -------
        array of shape (..., d)

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[0.0], [2.0]]).inverse_transform([[4.0]])
        array([[5.]])
        """
        zca = self.whiten == "zca"
        options: dict[str, Any] = {"out": out, "progress": progress, "invariant": zca}
        return over_rows(self, Projection.inverse_transform, Z, None, of_scores=not zca, **options)

    def score_samples(self, X: Any) -> Any:
        """Return each row's log density under probabilistic PCA, without a d x d matrix.

        Where the model has null directions, the density is that on its support, and a row off the
        support gets a very low score.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[-1.0], [0.0], [1.0]]).score_samples([[0.0]]).round(4)
        array([-0.9189])
        """
        return over_rows(self, density.log_likelihood, X, "score", narrow=False, invariant=True)

    def covariance(self) -> Array:
        """Return the model's (d, d) covariance in the data's units. Whitening does not change it.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[-2.0], [0.0], [2.0]]).covariance().round(6)
        array([[4.]])
        """
        return density.covariance(self, inverse=False)

    def precision(self) -> Array:
        """Return the inverse of `covariance`, on its support if it is singular.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[-2.0], [0.0], [2.0]]).precision().round(6)
        array([[0.25]])
        """
        return density.covariance(self, inverse=True)

    def truncate(self, n_components: int | float) -> "PCAModel":
        """Return the model of the first components: a count, or a fraction of the variance.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[0.0, 1.0], [3.0, 4.0], [6.0, 8.0]]).truncate(0.9).n_components
        1
        """
        with self._guard():
            return self._with(**truncated(self, n_components))

    def to(self, like: Any) -> "PCAModel":
        """Return the model in another library, on another device or in another precision.

        Parameters
        ----------
        like : array, dtype, torch device or its name, or CuPy device
            A floating-point array sets the precision too, and a dtype of any library that alone;
            half gives float32. Within torch or JAX, gradients keep flowing.

        Examples
        --------
        >>> import anypca, numpy as np
        >>> anypca.fit([[0.0], [2.0]]).to(np.float32).components.dtype
        dtype('float32')
        """
        owner, bits = backend_of(self.components), float_bits(like)
        backend, dtype = owner if bits else backend_at(like), getattr(like, "dtype", None)
        arrays = {name: backend.adopt(getattr(self, name), owner) for name in _present(self)}
        if bits or (dtype is not None and backend.is_floating(dtype)):
            narrow = bits <= 32 if bits else backend.gives_float32(dtype)
            dtype = backend.float_of(narrow)
            with backend.guard():
                arrays = {name: backend.cast(x, dtype) for name, x in arrays.items()}
        if not backend.tracks_gradient(arrays["components"], ever=True):
            arrays |= dict.fromkeys(DERIVATIVES)
        return self._with(**arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to exactly this path, atomically, as a versioned ``.npz`` without pickle.

        See Also
        --------
        anypca.load : Has an example.
        """
        storage.write(self, path)

    def summary(self) -> Summary:
        """Return the table of variance, percent and cumulative percent.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]]).summary()
        component  variance  percent  cumulative
              PC1         9    75.00       75.00
              PC2         3    25.00      100.00
        """
        analysis.refuse_stack(self, "summary")
        return summarise(self)

    def _by_variable(self, table: Callable[[ModelArrays], Array], prefix: str = "PC") -> Any:
        backend, library = backend_of(self.components), self.table_library
        has_labels = backend.is_plain and library and (self.feature_names or library == "xarray")
        values: Any = analysis.by_variable(self, table, math.nan if has_labels else 0.0)
        if not has_labels:
            return values
        names = component_names(self.n_components, prefix)
        if library == "xarray" and self.layout:
            from anypca._data.xarray import by_variable

            return by_variable(values, self.layout, names)
        from anypca._data.frames import labelled_frame

        columns = dict(zip(names, values.T, strict=True))
        return labelled_frame(columns, "variable", self.feature_names or (), library)

    def _by_row(
        self, function: RowFunction, X: Any, prefix: str = "PC", weights: Any = None
    ) -> Any:
        names = component_names(self.n_components, prefix)
        return over_rows(self, function, X, names, narrow=False, weights=weights)

    def loadings(self) -> Any:
        """Return each axis times its standard deviation, shape (d, k).

        With ``scale=True`` these are the correlations of the variables with the components. A
        model fitted on a table returns a table here and in the other (d, k) methods.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1).loadings().round(3).T
        array([[3., 4.]])
        """
        return self._by_variable(analysis.loadings)

    def contributions(self, X: Any = None, sample_weight: Any = None) -> Any:
        """Return the percent of each component due to each variable (d, k), or row of `X` (n, k).

        Parameters
        ----------
        X : rows of shape (n, d), optional
        sample_weight : array of shape (n,), optional
            The weights of these rows; by default 1. With those of the fit, its rows sum to 100.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1).contributions().round(3).T
        array([[36., 64.]])
        """
        if X is None:
            if sample_weight is not None:
                raise ValueError("sample_weight has one weight per row of X; pass X as well.")
            return self._by_variable(analysis.variable_contributions)
        divisor = self.n_samples - 1.0
        if sample_weight is not None:
            divisor = self.divisor or divisor_of(sample_weight)
        function = functools.partial(analysis.row_contributions, divisor)
        return self._by_row(function, X, weights=sample_weight)

    def cos2(self, X: Any = None) -> Any:
        """Return how much of each variable (d, k), or row of `X` (n, k), each component shows.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]], 1).cos2([[3.0, 1.0]]).round(3)
        array([[0.9]])
        """
        if X is None:
            return self._by_variable(lambda model: analysis.correlations(model) ** 2)
        return self._by_row(analysis.row_cos2, X)

    def correlations(self, X: Any, others: Any, sample_weight: Any = None) -> Any:
        """Return the correlations (m, k) of columns that were not fitted with the scores of `X`.

        Parameters
        ----------
        X : rows of shape (n, d)
        others : array, table or series of shape (n, m) or (n,)
            With labels, it is matched with a table's rows by them. Each column counts the rows
            where it has a value, and a constant one gives 0. A table gives a table.
        sample_weight : array of shape (n,), optional

        Examples
        --------
        >>> import anypca
        >>> X = [[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]]
        >>> anypca.fit(X, 1).correlations(X, [5.0, 3.0, 1.0]).round(6)
        array([[-1.]])
        """
        analysis.refuse_stack(self, "correlations")
        return correlations_with(self, X, others, sample_weight)

    def varimax(self, X: Any = None, *, normalize: bool = True) -> Any:
        """Return the loadings rotated to simple structure (d, k), or the matching scores (n, k).

        Parameters
        ----------
        X : rows, optional
            If given, return their standardised, rotated scores.
        normalize : bool
            Give each variable the same say (Kaiser normalisation), as R does.

        Examples
        --------
        >>> import anypca
        >>> anypca.fit([[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]]).varimax().round(3).diagonal()
        array([3.   , 1.732])
        """
        owner = backend_of(self.components)
        with owner.guard():
            rotation = analysis.varimax_rotation(self._reduced(), normalize)
        if X is None:
            return self._by_variable(lambda model: analysis.loadings(model) @ rotation, "RC")

        def rotated(projection: Projection, data: Any, first: int, bulk: bool) -> Array:
            turn = projection.backend.cast(
                projection.backend.adopt(rotation, owner), projection.dtype
            )
            return analysis.standard_scores(projection, data, first, bulk) @ turn

        return self._by_row(rotated, X, "RC")

    def outliers(self, X: Any, alpha: float = 0.05) -> Outliers:
        """Return Hotelling's T² and the Q residual of each row, with their limits.

        Parameters
        ----------
        X : rows of shape (n, d)
        alpha : float
            The share of new, clean, Gaussian rows that should exceed each limit.

        Examples
        --------
        >>> import anypca, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(500, 3)) * [5, 1, 1]
        >>> anypca.fit(X, 1).outliers([[1, 0, 0], [30, 0, 0], [0, 6, 0]], alpha=0.01).flagged
        array([False,  True,  True])
        """
        analysis.refuse_stack(self, "outliers")
        return outliers_of(self, X, alpha)


def _present(model: ModelArrays) -> tuple[str, ...]:
    return ARRAYS + tuple(name for name in LIVE if getattr(model, name) is not None)


class _Unseen:
    """Carries a report through a function transform, but is no reason to compile again."""

    def __init__(self, report: Report) -> None:
        self.report = report

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unseen)

    def __hash__(self) -> int:
        return 0


def _flatten(model: PCAModel) -> tuple[list[Array], Any]:
    names = _present(model)
    facts = tuple((name, getattr(model, name)) for name in FACTS if name != "report")
    return [getattr(model, name) for name in names], (names, facts, _Unseen(model.report))


def _unflatten(rest: Any, arrays: Sequence[Array]) -> PCAModel:
    names, facts, unseen = rest
    fields: dict[str, Any] = dict([*zip(names, arrays, strict=True), *facts])
    return PCAModel(**fields, report=unseen.report)


def assemble(fields: dict[str, Any]) -> PCAModel:
    """Make a model whose arrays are read-only and that passes through function transforms."""
    backend: Backend = backend_of(fields["components"])
    backend.register_container(PCAModel, _flatten, _unflatten)
    fields = fields | {name: backend.freeze(fields[name]) for name in ARRAYS}
    return PCAModel(**fields)


def load(path: str | os.PathLike[str]) -> PCAModel:
    """Read a model written by `PCAModel.save`.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    PCAModel
        With NumPy arrays, whichever library saved it. Move it with `PCAModel.to`.

    Raises
    ------
    ValueError
        If the file is cut short, damaged, foreign or from a newer anypca.

    Examples
    --------
    >>> import anypca, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     anypca.fit([[0.0], [2.0]]).save(f"{folder}/model.npz")
    ...     anypca.load(f"{folder}/model.npz").mean
    array([1.])
    """
    return assemble(storage.read(path))
