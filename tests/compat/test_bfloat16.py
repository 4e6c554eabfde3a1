"""In bfloat16, a model with the line is no further from float32 than it is without.

Each comparison is a ratio of L2 errors, ours over the model's own. In a whole prediction most of both errors comes from
rounding the weights and from layers that the line leaves alone, and any change draws those afresh. So one ratio is
anywhere from 0.6 to 2, and the rule is about their average over seeds 0, 1, 2 and so on of the weights.
"""

import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import geometric_mean, median

import pytest
import torch
from torch.utils._pytree import tree_map_only

from sidelong._cli.bench.model_blocks import randomize
from sidelong.compat import models
from support import whole_models
from support.models import installed, left_to_model, needs
from support.whole_models import errors, features_for, predict, seed, some_whole_models, whole_model

MODELS = ("boltz", "boltzgen", "openfold3", "protenix")  # those that run under autocast


@pytest.fixture(autouse=True)
def same_dropout_in_every_type(monkeypatch):
    """ESMFold2 applies dropout in inference too, and on a GPU the mask that a seed gives depends on the type."""
    dropout = torch.nn.functional.dropout
    monkeypatch.setattr(
        torch.nn.functional, "dropout", lambda x, *args, **named: dropout(x.float(), *args, **named).to(x.dtype)
    )


@pytest.fixture(autouse=True)
def short_sampling(monkeypatch):
    monkeypatch.setattr(whole_models, "EFFORT", replace(whole_models.EFFORT, steps=2))


def ratio(ours, own, exact):
    return ((ours.float() - exact).norm() / (own.float() - exact).norm()).item()


def prediction_ratios(model, device, draws):
    """For each output, its ratio under each draw of the weights."""
    module, ratios = whole_model(model, device).module, defaultdict(list)
    try:
        for draw in range(draws):
            randomize(module, draw)
            exact, own = predict(model, device), predict(model, device, dtype=torch.bfloat16)
            with installed(model):
                ours = predict(model, device, kernels=True, dtype=torch.bfloat16)
            assert not left_to_model()
            ours, own = errors(ours, exact), errors(own, exact)
            for name in ours:
                ratios[name].append(ours[name] / own[name])
    finally:
        randomize(module)  # other tests share it
    return ratios


@needs(*MODELS)
def test_predictions_of_all_the_models(model_device):
    """A few draws of one model cannot tell 0.98 from 1. The median of all can, as no wild ratio moves it."""
    ratios = {
        (model, name): each for model in MODELS for name, each in prediction_ratios(model, model_device, 3).items()
    }
    middle = median(chain(*ratios.values()))
    print(f"all models {middle:.3f}")
    assert middle <= 1, ratios
    assert max(map(geometric_mean, ratios.values())) <= 2, ratios  # or one wrong output could hide behind the others


@some_whole_models(*MODELS)
def test_predictions_of_one_model(model, model_device, request):
    if (draws := request.config.getoption("--draws")) is None:
        pytest.skip("it takes minutes: give --draws 192")
    ratios = prediction_ratios(model, model_device, draws)
    pooled = geometric_mean(chain(*ratios.values()))
    print(model, f"{pooled:.3f}", {name: round(geometric_mean(x), 3) for name, x in ratios.items()})
    assert pooled <= 1


@contextmanager
def first_inputs(model, pattern, condition=lambda: True):
    """Yields a dict that fills with the first tensor arguments of each module whose class has `pattern` in its name."""
    calls = {}

    def record(name, _module, args, named):
        if name not in calls and condition():
            # Without the flags for working in place.
            tensors = {key: x for key, x in named.items() if torch.is_tensor(x)}
            calls[name] = tree_map_only(torch.Tensor, torch.clone, (args, tensors))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if re.search(pattern, type(module).__name__):
                hooks.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        yield calls


@torch.inference_mode()
def call_again(model, name, inputs, in_float32=False):
    args, named = tree_map_only(torch.Tensor, torch.Tensor.float, inputs) if in_float32 else inputs
    return model.get_submodule(name)(*args, **named)


@some_whole_models(*MODELS)
def test_each_kind_of_layer_on_the_inputs_of_a_prediction(model, model_device):
    """With the same input on both sides, no other layer's error hides a layer's own."""
    module, kinds = whole_model(model, model_device).module, "TriangleMultiplicat|TriangleAttention|Transition$"
    with first_inputs(module, kinds, partial(torch.is_autocast_enabled, model_device)) as calls:
        predict(model, model_device, dtype=torch.bfloat16)
    exact = {name: call_again(module, name, inputs, in_float32=True) for name, inputs in calls.items()}
    ratios = defaultdict(list)
    with torch.autocast(model_device, torch.bfloat16):
        own = {name: call_again(module, name, inputs) for name, inputs in calls.items()}
        with installed(model):
            for name, inputs in calls.items():
                models.calls.clear()
                ours = call_again(module, name, inputs)
                if models.calls and not left_to_model():
                    kind = re.search(kinds, type(module.get_submodule(name)).__name__)[0]
                    ratios[kind].append(ratio(ours, own[name], exact[name]))
    print(model, {kind: round(geometric_mean(each), 3) for kind, each in ratios.items()})
    assert len(ratios) == 3
    assert all(geometric_mean(each) <= 1 for each in ratios.values()), ratios


@needs("esmfold2")
def test_esmfold2_loaded_in_bfloat16(model_device, tmp_path, request):
    """It has no autocast: its linear maps are then bfloat16, and its norms stay float32.

    Its blocks are held to the rule on the inputs of a prediction, and with --draws so is its whole distogram.
    """
    whole_model("esmfold2", model_device).module.save_pretrained(tmp_path)
    load = type(whole_model("esmfold2", model_device).module).from_pretrained
    exact, rounded = (load(tmp_path, dtype=dtype).to(model_device) for dtype in (torch.float32, torch.bfloat16))
    exact._init_pair_state = rounded._init_pair_state = torch.zeros_like  # its random numbers may depend on the type

    @torch.no_grad()
    def distogram(module):
        features = features_for("esmfold2", model_device)
        seed()
        return module.fold(**features, num_loops=1, num_sampling_steps=2, num_diffusion_samples=1).distogram_logits

    draws, of_blocks, of_whole = request.config.getoption("--draws"), [], []
    for draw in range(draws or 3):
        rounded.load_state_dict(randomize(exact, draw).state_dict())
        with first_inputs(rounded, "PairUpdateLayer") as calls:
            own = distogram(rounded)
        right = distogram(exact)
        unpatched = {
            name: (call_again(rounded, name, x), call_again(exact, name, x, in_float32=True))
            for name, x in calls.items()
        }
        with installed("esmfold2"):
            ours = distogram(rounded)
            of_blocks += [ratio(call_again(rounded, name, x), *unpatched[name]) for name, x in calls.items()]
        assert not left_to_model()
        assert max((x - right).norm() for x in (ours, own)) < 0.05 * right.norm()
        of_whole.append(ratio(ours, own, right))
    print(f"esmfold2 blocks {geometric_mean(of_blocks):.3f} distogram {geometric_mean(of_whole):.3f}")
    assert geometric_mean(of_blocks) <= 1, of_blocks
    assert draws is None or geometric_mean(of_whole) <= 1, of_whole
