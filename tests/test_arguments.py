"""What every operation refuses."""

import pytest
import torch

import sidelong
from support import Backend
from support.calls import ALL_CALLS, Case

NOT_DENSE = {
    "torch.sparse_coo": torch.Tensor.to_sparse,
    "torch._mkldnn": torch.Tensor.to_mkldnn,
    "a nested one": lambda x: torch.nested.as_nested_tensor([x, x]),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", NOT_DENSE)
@pytest.mark.parametrize("name", ALL_CALLS)
def test_tensor_that_is_not_dense(name, kind):
    case = Case(name, Backend("cpu", "", torch.float32))
    tensors = case.tensors()
    for argument, x in tensors.items():
        with pytest.raises(ValueError, match=rf"^{name.split()[0]}: \S+ must be a dense tensor, got {kind}$"):
            case.ours(tensors | {argument: NOT_DENSE[kind](x)})


@pytest.mark.parametrize("write", [sidelong.softmax, lambda x, out: sidelong.residual_add([x], out=out)])
def test_sparse_out(write):
    x = torch.randn(3, 4)
    with pytest.raises(ValueError, match="out must be a dense tensor"):
        write(x, out=x.to_sparse())
