"""`PCA`: scikit-learn's interface over `anypca.fit`. It holds no mathematics."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from anypca._backends import backend_of
from anypca._centring.moments import Moments, moments_of
from anypca._data.inputs import (
    is_plain_matrix,
    is_reader,
    is_sharded,
    is_table,
    open_input,
    refuse_non_matrix,
    without_stored_index,
)
from anypca._data.uses import as_estimator_reads
from anypca._fit import fit_with, start_of
from anypca._labels import Names
from anypca._layout import Layout
from anypca._model import PCAModel
from anypca._model.projection import Projection
from anypca._model.rows import Misplaced, over_rows
from anypca._options import (
    SOLVERS,
    NComponents,
    Options,
    Sketch,
    Whiten,
    check_choice,
    check_whole,
    refuse_newer,
)
from anypca._resume import FittedRows, refuse_to_add
from anypca._solvers.plan import refuse_without_rows

#: "full" asks for the exact answer, which "auto" gives sooner.
_THEIR_SOLVERS = {"full": "auto", "covariance_eigh": "covariance", "arpack": "krylov"}
#: Programs flip, cut or replace these attributes, and expect `transform` to follow.
_EDITABLE = {
    "components_": "components",
    "mean_": "mean",
    "explained_variance_": "explained_variance",
}
#: Up to this width, a pickle of a plain `fit` has the d x d sums that `partial_fit` adds to.
_MAX_PICKLED_SUMS = 256
_STATE_VERSION = 2
#: The parameters that pickles of earlier releases lack.
_ADDED = {"eps": 0.0} | dict.fromkeys(("feature_axes", "feature_weight", "init", "batch_size"))


@dataclass(slots=True)
class _Fitted:
    """A model, the sums that `partial_fit` adds to, or both."""

    options: Options
    model: PCAModel | None = None
    moments: Moments | None = None


class _FromModel:
    """A fitted attribute: one of the model's arrays, writable, and kept if edits of it count."""

    def __init__(self, source: str) -> None:
        self.source = source

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: "PCA | None", owner: type) -> Any:
        if estimator is None:
            return self
        model = estimator.model_
        backend, value = backend_of(model.components), getattr(model, self.source)
        value = value * 1 if backend.is_frozen else value
        # A copy made under `no_grad` would lose the graph.
        if self.name in _EDITABLE and not backend.tracks_gradient(model.components, ever=True):
            estimator.__dict__[self.name] = value
        return value


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal component analysis with the interface of `sklearn.decomposition.PCA`.

    It takes whatever `anypca.fit` takes, tensors and GPU arrays included, but no stacks.

    Parameters
    ----------
    n_components : int, float, "mle", "threshold", "parallel" or None
    copy : bool
        Has no effect: the input is never changed.
    whiten : bool or "zca"
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}
        Or a solver of `anypca.fit`. All but "randomized" are exact.
    tol : float
        The relative residual at which "arpack" stops; 0 is machine precision.
    iterated_power : int or "auto"
    n_oversamples : int
    power_iteration_normalizer : {"auto", "QR", "LU", "none"}
        Settings of the randomized solver. All but "none" orthonormalise each iterate.
    random_state : int, RandomState or None
        Seeds the iterative solvers. None is the seed 0, not NumPy's global generator.
    center, scale, missing, eps, feature_axes, feature_weight, init
        As for `anypca.fit`.
    batch_size : int, optional
        `IncrementalPCA`'s. It has no effect: memory is bounded and the result exact without it.

    Attributes
    ----------
    model_ : PCAModel
    components_ : array of shape (k, d)
    explained_variance_, explained_variance_ratio_, singular_values_ : array of shape (k,)
    mean_, scale_ : array of shape (d,)
    noise_variance_ : array of shape ()
    n_components_, n_samples_, n_samples_seen_, n_features_in_ : int
    feature_names_in_ : array of str

    Examples
    --------
    >>> from anypca import PCA
    >>> from sklearn.datasets import load_iris
    >>> PCA(n_components=2).fit(load_iris().data).explained_variance_ratio_.round(3)
    array([0.925, 0.053])
    """

    __module__ = "anypca"
    # Under metadata routing, a pipeline's weights pass this step by, as they do scikit-learn's PCA.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}

    components_ = _FromModel("components")
    explained_variance_ = _FromModel("explained_variance")
    explained_variance_ratio_ = _FromModel("explained_variance_ratio")
    singular_values_ = _FromModel("singular_values")
    noise_variance_ = _FromModel("noise_variance")
    mean_ = _FromModel("mean")
    scale_ = _FromModel("scale")
    n_components_ = _FromModel("n_components")
    n_samples_ = _FromModel("n_samples")

    def __init__(
        self,
        n_components: NComponents = None,
        *,
        copy: bool = True,
        whiten: Whiten = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        center: bool = True,
        scale: bool = False,
        missing: str = "raise",
        eps: float = 0.0,
        feature_axes: Any = None,
        feature_weight: Any = None,
        init: PCAModel | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.center = center
        self.scale = scale
        self.missing = missing
        self.eps = eps
        self.feature_axes = feature_axes
        self.feature_weight = feature_weight
        self.init = init
        self.batch_size = batch_size

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows so far. Reading it decomposes nothing."""
        fitted: _Fitted | None = self.__dict__.get("_fitted")
        return (fitted.moments if fitted and fitted.moments else self.model_).n_samples

    def _options(self) -> Options:
        """Translate scikit-learn's parameters."""
        normalizer, power = self.power_iteration_normalizer, self.iterated_power
        check_choice("copy", self.copy, (True, False))
        check_choice("svd_solver", self.svd_solver, (*_THEIR_SOLVERS, *SOLVERS))
        check_choice("power_iteration_normalizer", normalizer, ("auto", "QR", "LU", "none"))
        sketch = Sketch(
            check_whole("n_oversamples", self.n_oversamples, least=1),
            None if power == "auto" else check_whole("iterated_power", power),
            orthogonalise=normalizer != "none",
        )
        solver = _THEIR_SOLVERS.get(self.svd_solver, self.svd_solver)
        if isinstance(self.random_state, np.random.RandomState):
            draws = solver in ("krylov", "randomized") or self.n_components == "parallel"
            seed = int(self.random_state.randint(2**31 - 1)) if draws else 0
        else:
            seed = (
                0 if self.random_state is None else check_whole("random_state", self.random_state)
            )
        shape = (self.n_components, self.center, self.scale, self.whiten, self.missing)
        options = Options(*shape, solver, self.tol, seed, sketch, self.eps, start_of(self.init))
        if self.batch_size is not None:
            check_whole("batch_size", self.batch_size, least=1)
        if self.svd_solver != "arpack" and not (
            self.tol and (solver == "krylov" or self.missing == "em")
        ):
            options.tol = None
        return options

    def _adopt(self, fitted: _Fitted, X: Any, width: int) -> Self:
        """Replace the fitted state, once nothing can fail any more."""
        state = self.__dict__
        for name in [name for name in state if name.endswith("_") and hasattr(PCA, name)]:
            del state[name]
        if is_table(X) or "feature_names_in_" in state:
            validate_data(self, X, skip_check_array=True)
        names = (fitted.model or fitted.moments).feature_names  # type: ignore[union-attr]
        if X is not None and names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        state.pop("_rows", None)
        self._fitted, self.n_features_in_ = fitted, width
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the rows of `X`, forgetting earlier ones. `y` is ignored."""
        if len(getattr(X, "shape", ())) > 2 and self.feature_axes is None:
            refuse_non_matrix(X.shape)
        fitted = _Fitted(self._options())
        layout = Layout.asked(self.feature_axes, self.feature_weight)
        is_summed = isinstance(X, Moments) or is_reader(X) or is_sharded(X)
        opened = None if is_summed else open_input(X, layout=layout)
        model, fitted.moments = fit_with(
            opened or X, fitted.options, sample_weight, layout, resumable=True
        )
        refuse_non_matrix(model.components.shape)
        fitted.model, rows = model, None
        if opened and fitted.moments is None and self.missing != "em":
            rows = FittedRows.of(X, opened, sample_weight, model)
        self._adopt(fitted, X, model.n_features)
        if opened:
            self._rows = rows
        return self

    @available_if(lambda self: self.missing != "em")  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add any number of rows to those seen so far. The decomposition waits until it is read.

        It continues a `fit` too. Data above 32 MB may then be read again, so it must still exist.

        Examples
        --------
        >>> from anypca import PCA
        >>> PCA(1).partial_fit([[0.0]]).partial_fit([[2.0], [4.0]]).mean_
        array([2.])
        """
        options = self._options()
        refuse_without_rows(options.solver)
        if not self.__sklearn_is_fitted__():
            layout = Layout.asked(self.feature_axes, self.feature_weight)
            moments = moments_of(X, sample_weight, self.missing, layout=layout)
            options.count(moments._width, moments._width)
            return self._adopt(_Fitted(options, None, moments), X, moments.n_features)
        moments = self._moments()
        rows = self._checked(X, moments.feature_names, moments._layout)
        added = moments_of(rows, sample_weight, self.missing, layout=moments._layout)
        moments, names = moments + added, self.__dict__.pop("feature_names_in_", None)
        self._adopt(_Fitted(options, None, moments), None, moments.n_features)
        if names is not None:
            self.feature_names_in_ = names
        return self

    def _moments(self) -> Moments:
        """Return the sums of all rows so far."""
        rows: FittedRows | None = self.__dict__.get("_rows")
        if self._fitted.moments is not None:
            return self._fitted.moments
        if rows is None:
            refuse_to_add(
                "were not kept (they had estimated gaps, or went through a trace or a pickle)"
            )
        return rows.moments()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out rows, and sums that would dwarf the model, unless `partial_fit` was called."""
        state = dict(super().__getstate__())
        if "_rows" in state:
            rows, moments = state["_rows"], None
            if self.n_features_in_ <= _MAX_PICKLED_SUMS:
                moments = rows.moments() if rows and rows.is_copy else self._fitted.moments
            state["_fitted"] = replace(self._fitted, moments=moments)
            del state["_rows"]
        if "_fitted" in state:
            fitted = state["_fitted"]
            state["_fitted"] = (
                _STATE_VERSION,
                fitted.options.plain(),
                fitted.model,
                fitted.moments,
            )
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("_fitted"), tuple):  # Release 0.1 pickled the object itself.
            version, options, *results = state["_fitted"]
            refuse_newer(version, _STATE_VERSION, "PCA")
            state = state | {"_fitted": _Fitted(Options.from_plain(options), *results)}
        super().__setstate__(_ADDED | state)

    def __dir__(self) -> list[str]:
        """Hide what waits for a decomposition: a notebook's display reads all that is listed."""
        if "_fitted" not in self.__dict__ or self._fitted.model is not None:
            return list(super().__dir__())
        waiting = {name for name, held in vars(PCA).items() if isinstance(held, _FromModel)}
        return sorted(set(object.__dir__(self)) - waiting - {"model_", "_n_features_out"})

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    @property
    def model_(self) -> PCAModel:
        """The fitted `PCAModel`."""
        state = self.__dict__
        fitted: _Fitted | None = state.get("_fitted")
        if fitted is None:
            raise NotFittedError("This PCA is not fitted yet. Call fit or partial_fit first.")
        if fitted.model is None:
            fitted.model, _ = fit_with(fitted.moments, fitted.options)
        model = fitted.model
        for name, source in _EDITABLE.items():
            if name in state:
                model = model._edited(source, state[name])
        if self.whiten != model.whiten or self.eps != model.eps:
            options = Options(whiten=self.whiten, eps=self.eps)
            model = model._with(whiten=options.whiten, eps=options.eps)
        return model

    def _checked(self, X: Any, names: Names | None, layout: Layout | None) -> Any:
        """Return `X` with its columns in the given order, as scikit-learn reads them."""
        named = "feature_names_in_" in self.__dict__
        if is_plain_matrix(X) and not named:
            return X
        X = without_stored_index(X, names)
        is_matched = hasattr(X, "dims") or hasattr(X, "var_names")
        if is_table(X) or (named and not is_matched):
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        rows = self._read(X, names, layout)
        if len(rows.shape) < 2:
            refuse_non_matrix(rows.shape)
        return rows

    def _read(self, X: Any, names: Names | None, layout: Layout | None) -> Any:
        return as_estimator_reads(X, names, layout, labelled=self.feature_axes is not None)

    def transform(self, X: Any) -> Any:
        """Project rows on the components."""
        model = self.model_
        try:
            return model.transform(self._checked(X, model.feature_names, model.layout))
        except Misplaced as error:
            where = (
                f"{type(self).__name__}.transform() must use the same namespace and device as fit"
            )
            raise Misplaced(f"{where}; the model is in model_. {error}") from None

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model and project the same rows. NaN or inf under weight 0 gives NaN scores."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        self.fit(X, y, **weights)  # A subclass's own `fit` may take no weights.
        model = self.model_
        options = {"checked": sample_weight is None, "invariant": self.whiten == "zca"}
        rows, columns = self._read(X, model.feature_names, model.layout), model._score_names()
        return over_rows(model, Projection.transform, rows, columns, **options)

    def inverse_transform(self, X: Any) -> Any:
        """Rebuild rows from their scores."""
        model = self.model_
        features = (model.feature_names, model.layout) if model.whiten == "zca" else (None, None)
        return model.inverse_transform(self._read(X, *features))

    def score_samples(self, X: Any) -> Any:
        """Return each row's log density under probabilistic PCA."""
        model = self.model_
        return model.score_samples(self._checked(X, model.feature_names, model.layout))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log density of the rows."""
        scores = self.score_samples(X)
        scores = scores.data if hasattr(scores, "dims") else scores
        backend = backend_of(scores)
        if 0 in scores.shape:
            raise ValueError("The mean score of 0 samples is not defined; pass some rows.")
        with backend.guard():
            total = backend.total(backend.cast(backend.detach(scores), backend.wide))
        return total / math.prod(map(int, scores.shape))

    def get_covariance(self) -> Any:
        """Return the model's covariance matrix."""
        return self.model_.covariance()

    def get_precision(self) -> Any:
        """Return the inverse of the model's covariance matrix."""
        return self.model_.precision()

    @property
    def _n_features_out(self) -> int:
        model = self.model_
        return model.n_features if model.whiten == "zca" else model.n_components

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = tags.array_api_support = True
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags
