"""Three gloo processes on loopback. They run once, and each test reads their results."""

import copy
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, assert_same, decaying, normal

import anypca

torch = pytest.importorskip("torch")
dist, assert_close = torch.distributed, torch.testing.assert_close
pytestmark = pytest.mark.only("torch-cpu")

X, RANKS = decaying(111, 6) + 1e4, 3
OWN = [slice(0, 0), slice(0, 100), slice(100, 111)]
BATCH_SIZES = [(40, 3, 0), (0, 17, 0), (25, 20, 5), (1, 0, 0)]
GAPPY = np.where(normal(111, 6, seed=1) > 1, np.nan, X) * [1, 1, 1e160, 1, 1, 1]
GAPPY[100:, 0] = np.nan
MASK, TARGET = normal(37, 3, seed=2) > -1, normal(111, 6, seed=3)


def as_nccl_would(collective, log):
    def checked(*arguments, **options):
        for each in arguments:
            for x in each if isinstance(each, list) else [each]:
                assert not torch.is_tensor(x) or (x.is_contiguous() and x.is_floating_point())
        log.append(collective.__name__)
        return collective(*arguments, **options)

    return checked


def moments(rank):
    import pandas as pd

    log = []
    for name in ("all_gather", "all_reduce", "broadcast"):
        setattr(dist, name, as_nccl_would(getattr(dist, name), log))
    table = pd.DataFrame(X[OWN[rank]], columns=list("fbcdea"))
    found = {
        "plain": anypca.Moments.of(torch.tensor(X[OWN[rank]])).all_reduce(),
        "gappy": anypca.Moments.of(GAPPY[OWN[rank]], missing="mean").all_reduce(),
        "table": anypca.Moments.of(table.iloc[:, :: -1 if rank == 2 else 1]).all_reduce(),
        "none": anypca.Moments.of(X[:0]).all_reduce(),
    }
    with pytest.raises(ValueError, match="rank 2 have other features"):
        anypca.Moments.of(X[:, : 6 - rank // 2]).all_reduce()
    return found | {"collectives": len(log)}


def layers(rank):
    torch.manual_seed(0)
    net = torch.nn.Sequential(anypca.nn.PCA(6, 3), torch.nn.Linear(3, 1)).double()
    parallel = torch.nn.parallel.DistributedDataParallel(net)
    for batch in torch.tensor(X).split(np.ravel(BATCH_SIZES).tolist())[rank::RANKS]:
        parallel(batch).sum().backward()
    parallel(torch.full((4, 6), torch.nan if rank else 1e4, dtype=torch.float64))
    local = anypca.nn.PCA(6, 3, sync=False)
    for _ in range(rank + 1):
        local(torch.tensor(X[:10]))
    whiten = copy.deepcopy(anypca.nn.Whiten(6, 2, process_group=dist.new_group()))
    x = torch.tensor(X[OWN[rank]], requires_grad=True)
    white = whiten(x)
    (white * torch.tensor(TARGET[OWN[rank]])).pow(2).sum().backward()
    return {"pca": net[0].state_dict(), "local": local.model, "white": (white.detach(), x.grad)}


def sharded():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh, tokens = init_device_mesh("cpu", (RANKS,)), torch.tensor(X).reshape(37, 3, 6)
    x, mask = (distribute_tensor(each, mesh, [Shard(0)]) for each in (tokens, torch.tensor(MASK)))
    model = anypca.fit(x, 2, feature_axes=-1, sample_weight=mask)
    with pytest.raises(ValueError, match="rank"):
        anypca.fit(distribute_tensor(torch.tensor([[0.0], [1.0], [np.nan]]), mesh, [Shard(0)]))
    copies, layer = distribute_tensor(tokens, mesh, [Replicate()]), anypca.nn.PCA(6, 2)
    results = [model.transform(x), model.inverse_transform(model.transform(x)), model.outliers(x).q]
    results += [anypca.nn.PCA(6, 2)(x, mask), layer(copies)]
    return {"sharded": (model, layer.model, [each.full_tensor() for each in results])}


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    torch.save(sharded() | layers(rank) | moments(rank), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_ranks(xp, tmp_path, subtests):
    pytest.importorskip("pandas")
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=RANKS)
    found = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(RANKS)]
    for check in (merged_moments, one_basis, whitening_of_all_rows, sharded_tensors):
        with subtests.test(check.__name__):
            check(found)


def merged_moments(found):
    options = {"missing": "mean", "scale": True}
    for each in found:
        assert_promise(anypca.fit(each["plain"], 3).to(X), X, one_pass=True)
        assert torch.equal(each["plain"].covariance(), found[0]["plain"].covariance())
        assert_same(anypca.fit(each["gappy"], 3, **options), anypca.fit(GAPPY, 3, **options))
        order = ["fbcdea".index(name) for name in each["table"].feature_names]
        assert_allclose(each["table"].covariance(), np.cov(X[:, order].T), atol=1e-10)
        assert each["none"].n_samples == 0
        assert each["collectives"] == 3 * 3 + 2 + 1


def one_basis(found):
    expected = anypca.fit(np.vstack([X, np.full((4, 6), 1e4)]), 3)
    for rank, each in enumerate(found):
        assert_close(each["pca"], found[0]["pca"], atol=0, rtol=0)
        assert_allclose(each["pca"]["deviations"], expected.deviations)
        assert_allclose(each["pca"]["components"].abs(), abs(expected.components), atol=1e-9)
        assert each["local"].n_samples == 10 * (rank + 1)


def whitening_of_all_rows(found):
    x = torch.tensor(X, requires_grad=True)
    white = anypca.nn.Whiten(6, 2)(x)
    (white * torch.tensor(TARGET)).pow(2).sum().backward()
    for part, expected in enumerate((white, x.grad)):
        assert_close(torch.cat([each["white"][part] for each in found]), expected)


def sharded_tensors(found):
    tokens, mask = torch.tensor(X).reshape(37, 3, 6), torch.tensor(MASK)
    for model, of_copies, results in (each["sharded"] for each in found):
        assert_promise(model.to(X), X[MASK.ravel()], one_pass=True)
        assert of_copies.n_samples == 111
        scores = model.transform(tokens)
        expected = [scores, model.inverse_transform(scores), model.outliers(tokens).q]
        expected += [anypca.nn.PCA(6, 2)(tokens, mask), anypca.nn.PCA(6, 2)(tokens)]
        assert_close(results, expected)
