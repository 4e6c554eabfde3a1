import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import relay
from support.pair_attention import check, make_inputs, random_grads

lengths = st.one_of(st.integers(1, 200), st.sampled_from([63, 64, 65, 96, 128, 192, 193, 257]))
layouts = st.one_of(
    st.permutations(range(4)).map(lambda order: {"order": (*order, 4)}),
    st.fixed_dictionaries(
        {
            "order": st.permutations(range(5)),
            "offset": st.sampled_from([0, 1, 8]),
            "pad": st.sampled_from([0, 1, 8]),
            "step": st.sampled_from([1, 2]),
        }
    ),
)


@settings(max_examples=40)
@given(data=st.data())
def test_any_shapes_strides_types_and_masks(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    inputs = make_inputs(
        backend,
        batch=(draw(st.integers(1, 2)),),
        rows=draw(st.integers(1, 7)),
        heads=draw(st.integers(1, 3)),
        queries=draw(lengths),
        keys=draw(lengths),
        dim=draw(st.one_of(st.sampled_from([8, 16, 32, 64]), st.integers(1, 64 if backend.kernel == "sm90" else 128))),
        mask=draw(st.sampled_from(["bool", "float", None])),
        gate=draw(st.booleans()),
    )
    if "key_mask" in inputs:
        mask = inputs["key_mask"]
        hidden = draw(st.slices(mask.shape[-1]).filter(lambda part: (part.step or 1) > 0))
        mask[:, draw(st.integers(0, mask.shape[1] - 1)), :, :, hidden] = mask.dtype != torch.bool and -torch.inf
    bias = inputs.pop("pair_bias")
    if draw(st.integers(0, 4)):
        bias = bias[: draw(st.sampled_from([1, None])), :, : draw(st.sampled_from([1, None]))]
        inputs["pair_bias"] = backend.randn(*bias.shape, dtype=draw(st.sampled_from([None, torch.float32])))

    differentiable = [name for name, x in inputs.items() if x.is_floating_point()]
    wanted = draw(st.one_of(st.none(), st.lists(st.sampled_from(differentiable), unique=True)))
    inputs = {name: relay(x, **draw(layouts)) for name, x in inputs.items()}
    inputs |= {"empty": draw(st.sampled_from(["zero", "mean"])), "return_lse": draw(st.booleans())}
    grads = random_grads(inputs)
    grads["out"] = relay(grads["out"], **draw(layouts))
    # A draw may leave a query one key or none, or sum a gradient over thousands of terms that cancel.
    check(inputs, grads, wanted, may_vanish=["out", *differentiable])
