"""Lets skl2onnx convert `anypca.PCA`, alone or in a pipeline."""

from typing import Any

import numpy as np
from skl2onnx import update_registered_converter
from skl2onnx.algebra import onnx_ops
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

from anypca._backends import HOST
from anypca._estimator import PCA
from anypca._model.affine import Affine
from anypca._model.projection import Projection

__all__ = ["register"]


def register() -> None:
    """Register the converter with skl2onnx. The graph refuses no cell: NaN gives NaN.

    Examples
    --------
    >>> anypca.onnx.register()  # doctest: +SKIP
    >>> graph = skl2onnx.to_onnx(pipeline, X[:1])  # doctest: +SKIP
    """
    update_registered_converter(PCA, "AnypcaPCA", _shape, _convert)


def _shape(operator: Any) -> None:
    given, width = operator.inputs[0], operator.raw_operator._n_features_out
    kind = DoubleTensorType if isinstance(given.type, DoubleTensorType) else FloatTensorType
    operator.outputs[0].type = kind([given.get_first_dimension(), width])


def _convert(scope: Any, operator: Any, container: Any) -> None:
    model = operator.raw_operator.model_.to(np.empty(0))
    kept, rows = model.layout and model.layout.kept, operator.inputs[0]
    folds = model.feature_axes not in (None, (-1,), (1,))
    if model.missing == "em" or folds or (kept is not None and model.whiten == "zca"):
        raise NotImplementedError(
            "An ONNX graph takes a matrix and estimates no gaps. Fit on a matrix with "
            "missing='mean' and, for ZCA, without the columns of weight 0."
        )
    dtype = np.float64 if isinstance(rows.type, DoubleTensorType) else np.float32
    model = model._reduced()
    affine = Affine.of(Projection(HOST, model, HOST.wide, checked=False), dtype, one_product=True)

    def node(name: str, *inputs: Any, **attributes: Any) -> Any:
        make = getattr(onnx_ops, f"Onnx{name}")
        return make(*inputs, op_version=container.target_opset, **attributes)

    rows = node("Cast", rows, to=operator.outputs[0].type.to_onnx_type().tensor_type.elem_type)
    if kept is not None:
        rows = node("Gather", rows, kept.astype(np.int64), axis=1)
    if model.missing == "mean":
        rows = node("Where", node("IsNaN", rows), model.column_mean.astype(dtype), rows)
    # The mean is subtracted first, so that a large one costs no digits.
    scores = node("MatMul", node("Sub", rows, affine.origin), affine.weight.T)
    node("Add", scores, affine.bias, output_names=operator.outputs[:1]).add_to(scope, container)
