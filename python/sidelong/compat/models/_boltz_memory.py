"""Boltz's steps, other than the pair layers, whose temporaries would decide the largest input. For inference only."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._arguments import autocast_type
from sidelong.compat.models._boltz_layers import update_block
from sidelong.compat.models._layers import bias_of
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Function

BAND_ELEMENTS = 2**26  # of a band's largest temporary: small beside a large input, and enough to fill a GPU


def _around_own(lean: Function) -> Callable[[Function], Function]:
    """Makes a `Site.wrap` of `lean(own, self, ...)`, where `own` is the model's method."""

    def wrap(own: Function) -> Function:
        replacement = if_plain(partial(lean, own))(own)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (own if self.training or torch.is_grad_enabled() else replacement)(self, *args, **kwargs)

        return method

    return wrap


def _in_place_of_own(lean: Function) -> Callable[[Function], Function]:
    return _around_own(lambda _, *args, **kwargs: lean(*args, **kwargs))


def by_bands(compute: Callable[[slice], Tensor], rows: int, row_elements: int) -> Tensor:
    """A `[batch, rows, ...]` tensor, from `compute` of a few rows at a time."""
    step = max(1, BAND_ELEMENTS // max(1, row_elements))
    first = compute(slice(0, step))
    if step >= rows:
        return first
    out = first.new_empty(first.shape[0], rows, *first.shape[2:])
    out[:, :step] = first
    for start in range(step, rows, step):
        out[:, start : start + step] = compute(slice(start, start + step))
    return out


@_in_place_of_own
def pairformer(self: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, use_kernels: bool = False) -> Any:
    """Only the first layer of the first block leaves its input as it is."""
    for index, block in enumerate(self.layers):
        s, z = update_block(block, s, z, mask, pair_mask, owned=index > 0)
    return s, z


@_in_place_of_own
def outer_product_mean(self: Any, m: Tensor, mask: Tensor, chunk_size: int | None = None) -> Tensor:
    normed, (batch, _, tokens, _) = self.norm(m), m.shape
    a, b = (x * mask[..., None].to(x.dtype) for x in (self.proj_a(normed), self.proj_b(normed)))
    with torch.autocast(m.device.type, enabled=False):
        counts = (mask.float().mT @ mask.float()).clamp(min=1)

    def band(rows: slice) -> Tensor:
        sums = (a[:, :, rows].flatten(2).mT @ b.flatten(2)).view(batch, -1, self.c_hidden, tokens, self.c_hidden)
        sums = sums.transpose(2, 3)
        means = torch.div(sums, counts[:, rows, :, None, None], out=sums.new_empty(sums.shape))
        return self.proj_o(means.flatten(3))

    return by_bands(band, tokens, batch * tokens * self.c_hidden**2)


@_in_place_of_own
def relative_positions(self: Any, feats: dict[str, Tensor]) -> Tensor:
    """The model multiplies one-hot features, of 8 bytes an entry. This looks up the same rows of the weight."""

    def offsets(name: str) -> Tensor:
        return feats[name][:, :, None] - feats[name][:, None]

    def bins(offset: Tensor, most: int, applies: Tensor) -> Tensor:
        return torch.where(applies, offset.clamp(-most, most) + most, 2 * most + 1)

    same_chain, same_entity, residues = offsets("asym_id") == 0, offsets("entity_id") == 0, offsets("residue_index")
    of_token = bins(offsets("token_index"), self.r_max, same_chain & (residues == 0))
    of_chain = bins(offsets("sym_id"), self.s_max, same_entity if self.fix_sym_check else ~same_chain)
    if self.cyclic_pos_enc and (feats["cyclic_period"] > 0).any():
        period = torch.where(feats["cyclic_period"] > 0, feats["cyclic_period"], 10000)
        residues = (residues - period * (residues / period).round()).long()
    of_residue = bins(residues, self.r_max, same_chain)

    weight, count = self.linear_layer.weight.T.contiguous(), 2 * self.r_max + 2
    for_residue, for_token, for_entity, for_chain = weight.split([count, count, 1, 2 * self.s_max + 2])

    def band(rows: slice) -> Tensor:
        total = for_residue[of_residue[:, rows]] + for_token[of_token[:, rows]] + for_chain[of_chain[:, rows]]
        return (total + same_entity[:, rows, :, None] * for_entity).to(autocast_type(weight) or weight.dtype)

    return by_bands(band, residues.shape[1], residues[:, 0].numel() * weight.shape[1])


@_around_own
def contact_conditioning(own: Function, self: Any, feats: dict[str, Tensor]) -> Tensor:
    def band(rows: slice) -> Tensor:
        return own(self, {name: feats[name][:, rows] for name in ("contact_conditioning", "contact_threshold")})

    thresholds = feats["contact_threshold"]
    return by_bands(band, thresholds.shape[1], thresholds[:, 0].numel() * self.encoder.out_features)


@_around_own
def pairwise_conditioning(own: Function, self: Any, z_trunk: Tensor, token_rel_pos_feats: Tensor) -> Tensor:
    def band(rows: slice) -> Tensor:
        return own(self, z_trunk[:, rows], token_rel_pos_feats[:, rows])

    return by_bands(band, z_trunk.shape[1], 2 * z_trunk[:, 0].numel())


@_in_place_of_own
def diffusion_conditioning(
    self: Any, s_trunk: Tensor, z_trunk: Tensor, relative_position_encoding: Tensor, feats: dict[str, Tensor]
) -> tuple[Any, ...]:
    """The token layers' biases have the model's shape, but lie with the keys innermost, as attention reads them."""
    z = self.pairwise_conditioner(z_trunk, relative_position_encoding)
    q, c, atom_pairs, to_keys = self.atom_encoder(feats=feats, s_trunk=s_trunk, z=z)
    encoder, decoder = (
        torch.cat([layer(atom_pairs) for layer in layers], -1)
        for layers in (self.atom_enc_proj_z, self.atom_dec_proj_z)
    )
    layers, heads = self.token_trans_proj_z, self.token_trans_proj_z[0][1].out_features
    biases = z.new_empty(len(z), len(layers) * heads, *z.shape[1:3], dtype=autocast_type(z) or z.dtype)
    for bias, (norm, linear) in zip(biases.split(heads, 1), layers, strict=True):
        bias.copy_(bias_of(z, norm, linear))
    return q, c, to_keys, encoder, decoder, biases.movedim(1, -1)


@_around_own
def confidence(
    own: Function,
    self: Any,
    s_inputs: Tensor,
    s: Tensor,
    z: Tensor,
    x_pred: Tensor,
    feats: dict[str, Tensor],
    pred_distogram_logits: Tensor,
    multiplicity: int = 1,
    run_sequentially: bool = False,
    use_kernels: bool = False,
) -> dict[str, Any]:
    """For one sample, which is how a prediction goes through them. No term outlives its addition to `z`."""
    if multiplicity > 1:
        given = s_inputs, s, z, x_pred, feats, pred_distogram_logits
        return own(self, *given, multiplicity, run_sequentially, use_kernels)
    s_inputs, x_pred = self.s_inputs_norm(s_inputs), x_pred.flatten(0, -3)
    s = s if self.no_update_s else self.s_norm(s)
    s = s + self.s_input_to_s(s_inputs) if self.add_s_input_to_s else s
    centres = feats["token_to_rep_atom"].float() @ x_pred
    distances = torch.cdist(centres, centres)

    z = self.z_norm(z).float()
    if self.add_z_input_to_z:
        z += self.rel_pos(feats)
        z += self.token_bonds(feats["token_bonds"].float())
        if self.bond_type_feature:
            z += self.token_bonds_type(feats["type_bonds"].long())
        z += self.contact_conditioning(feats)
    z += self.s_to_z(s_inputs)[:, :, None]
    z += self.s_to_z_transpose(s_inputs)[:, None]
    if self.add_s_to_z_prod:
        z += self.s_to_z_prod_out(self.s_to_z_prod_in1(s_inputs)[:, :, None] * self.s_to_z_prod_in2(s_inputs)[:, None])
    z += self.dist_bin_pairwise_embed(torch.bucketize(distances, self.boundaries))

    mask = feats["token_pad_mask"]
    s, z = self.pairformer_stack(s, z, mask=mask, pair_mask=mask[:, :, None] * mask[:, None], use_kernels=use_kernels)
    scores = self.confidence_heads(
        s=s, z=z, x_pred=x_pred, d=distances, feats=feats, multiplicity=1, pred_distogram_logits=pred_distogram_logits
    )
    return ({"s_conf": s, "z_conf": z} if self.return_latent_feats else {}) | scores


@_around_own
def confidence_heads(
    own: Function, self: Any, s: Tensor, z: Tensor, x_pred: Tensor, d: Tensor, feats: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """With separate heads within and between chains, the model keeps six tensors of logits, where two are results."""
    if self.use_separate_heads:
        same_chain = (feats["asym_id"][:, :, None] == feats["asym_id"][:, None])[..., None]

        def choose(within: Any, between: Any, pairs: Tensor) -> Tensor:
            def band(rows: slice) -> Tensor:
                return torch.where(same_chain[:, rows], within(pairs[:, rows]), between(pairs[:, rows])).float()

            return by_bands(band, pairs.shape[1], pairs[:, 0].numel())

        self = copy.copy(self)  # a stand-in that has one head of each kind
        self.use_separate_heads = False
        self.to_pae_logits = partial(choose, self.to_pae_intra_logits, self.to_pae_inter_logits)
        self.to_pde_logits = partial(choose, self.to_pde_intra_logits, self.to_pde_inter_logits)
    return own(self, s, z, x_pred, d, feats, *args, **kwargs)
