"""The torch device "sim". Its tensors hold a CPU tensor each, and refuse to meet a bare one."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from stand_ins import charge, exceeds_memory

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE, CPU = torch.device("sim:0"), torch.device("cpu")

FACTORIES = "empty.memory_format empty_strided eye.m arange.start_step full _efficientzerotensor"
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
#: These read a value, size their result by one, or check a solver's status.
WAITS = {"_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors"}
WAITS |= {"_linalg_eigh", "_linalg_svd"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {}
        if held.layout == torch.strided:
            layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        kind = cls if layout else Sparse
        self = cls._make_wrapper_subclass(
            kind, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def __reduce_ex__(self, protocol):
        return OnDevice, (self.held.clone(),)

    def __deepcopy__(self, memo):
        return OnDevice(self.held.clone()).requires_grad_(self.requires_grad)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert sim:0 device type tensor to numpy")
        return self.detach().cpu().numpy()


class Sparse(OnDevice):
    """The dispatcher takes it for a dense tensor, so its own methods are passed on here."""

    layout = property(lambda self: self.held.layout)

    def dense_dim(self):
        return self.held.dense_dim()

    def __matmul__(self, other):
        result = self.held @ other.held
        charge("sparse product", (self.held.values(), other.held), (result,))
        return OnDevice(result)


def _passed_on(name, launch):
    def method(self):
        result = getattr(self.held, name)()
        charge(name, results=[result] * (name == "to_dense"), launch=launch)
        return OnDevice(result)

    setattr(Sparse, name, method)


for _name in ("detach", "t", "values", "col_indices", "crow_indices"):
    _passed_on(_name, launch=False)
for _name in ("to_dense", "to_sparse_coo", "to_sparse_csr", "coalesce"):
    _passed_on(_name, launch=True)


def _sparse_csr_tensor(*parts, real=torch.sparse_csr_tensor, **options):
    if not isinstance(parts[0], OnDevice):
        return real(*parts, **options)
    return OnDevice(real(*(x.held for x in parts[:3]), *parts[3:], **options))


torch.sparse_csr_tensor = _sparse_csr_tensor


def _run(op, args, kwargs):
    name = op.overloadpacket.__name__
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    target = kwargs.get("device")
    stays = target is None or target.type == DEVICE.type
    if target is not None:
        kwargs = kwargs | {"device": CPU}
    on_host = [x for x in given if not isinstance(x, OnDevice)]
    if any(x.ndim for x in on_host) and not name.startswith(("copy_", "_to_copy", "index")):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device")
    bare, named = tree_map_only(OnDevice, lambda x: x.held, (args, kwargs))
    if name in PRODUCTS and op._overloadname == "dtype":  # The CPU lacks `out_dtype=`.
        result = op.overloadpacket.default(*(x.to(bare[-1]) for x in bare[:-1]))
    else:
        result = op(*bare, **named)

    results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
    writes = name.endswith("_") or "out" in kwargs
    if not (op.is_view or writes) and exceeds_memory(results):
        raise torch.OutOfMemoryError("sim out of memory.")
    blocking = name == "copy_" and bool(on_host) and not (len(args) > 2 and args[2])
    masked = name.startswith("index") and any(x.dtype == torch.bool for x in given[1:])
    left = args[PRODUCTS[name]] if name in PRODUCTS else None
    charge(
        name,
        given,
        results,
        launch=not (op.is_view or "empty" in name or name == "_unsafe_view"),
        waits=name in WAITS or masked or blocking or not stays,
        product=None if left is None else (str(left.dtype)[6:], left.shape[-1]),
    )
    if writes:
        changed = kwargs.get("out", args[0] if args else None)
        if isinstance(changed, OnDevice) and torch.Tag.inplace_view in op.tags:
            with torch._C._DisableTorchDispatch():
                changed.data = OnDevice(changed.held)
        return changed
    return tree_map_only(torch.Tensor, OnDevice, result) if stays else result


# Calls that make a tensor out of none reach no `__torch_dispatch__`.
_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _name in FACTORIES.split():
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    _kernels.impl(_name, lambda *args, op=_op, **kwargs: _run(op, args, kwargs))
_kernels.impl("_copy_from", lambda source, target, *_: (target.held.copy_(source), target)[1])


def _lowered_matmul(left, right):
    with torch.autocast(DEVICE.type, enabled=False):
        low = torch.get_autocast_dtype(DEVICE.type) if left.dtype == torch.float32 else left.dtype
        return left.to(low) @ right.to(low)


_autocast = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
_autocast.fallback(torch.library.fallthrough_kernel)
_lowering = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
_lowering.impl("matmul", _lowered_matmul)
torch.serialization.add_safe_globals([OnDevice])
