"""`average_gradients`, for an elastic loop that is written by hand."""

import torch
from torch import Tensor

from ringfold.api.group import Group
from ringfold.torch.training.sparsity import dense_gradient, rows_used, sparse_tables, to_sparse
from ringfold.torch.training.tensors import is_dtensor, layout_of, local


def average_gradients(group: Group, model: torch.nn.Module, *, compress: str | None = None) -> None:
    """Replaces each parameter's gradient by its mean over the group, in place and in one call.

    A gradient that this worker lacks counts as zeros, and stays None only if all lack it. One that
    is sparse wherever it exists stays sparse. After an error the gradients are as they were.
    """
    # A shard's key says which it is, so that it can only meet its counterpart.
    parameters = {
        f"{name}: {layout_of(p)}" if is_dtensor(p) else name: p
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    tables = sparse_tables(model.modules())
    dense = {name: dense_gradient(p) for name, p in parameters.items()}
    rows = {name: rows_used(p) for name, p in parameters.items() if id(p) in tables}
    gradients = [p.grad for p in parameters.values()]
    sparse_axes = [
        0 if g is None or g.layout == torch.strided else g.sparse_dim() for g in gradients
    ]
    # Their means tell every worker whether a gradient is dense somewhere, whether it is sparse
    # somewhere, and then along how many axes.
    census = [
        torch.tensor([float(g is not None and g.layout == torch.strided) for g in gradients]),
        torch.tensor([float(axes > 0) for axes in sparse_axes]),
        torch.tensor([float(axes) for axes in sparse_axes]),
    ]
    x = {name: local(gradient) for name, gradient in dense.items()}, rows, census
    group.all_reduce(x, "mean", compress=compress, out=x)

    shares = zip(*map(Tensor.tolist, census), strict=True)
    for (name, p), (dense_share, sparse_share, axes) in zip(
        parameters.items(), shares, strict=True
    ):
        if dense_share:
            p.grad = dense[name]
        elif sparse_share:
            p.grad = to_sparse(dense[name], round(axes / sparse_share), rows.get(name), p.layout)
