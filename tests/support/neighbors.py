"""Awkward clouds, and the neighbour search and the sampling over all pairs, in plain PyTorch."""

import torch


def _uniform(points):
    return torch.rand(points, 3, dtype=torch.float64)


def _spoiled(points):
    bad = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=torch.float64)
    return _uniform(points).where(_uniform(points) > 0.1, bad[torch.randint(3, (points, 3))])


CLOUDS = {
    "uniform": _uniform,
    "round the origin": lambda points: torch.randn(points, 3, dtype=torch.float64),
    "far from the origin": lambda points: 50 * _uniform(points) + torch.tensor([4e5, -5e6, 30.0]),
    "lattice with duplicates": lambda points: (6 * _uniform(points) - 3).round(),  # with both zeros
    "one place": lambda points: torch.ones(points, 3, dtype=torch.float64),
    "flat": lambda points: _uniform(points) * torch.tensor([1.0, 0.0, 1e-4]),
    "every scale": lambda points: (_uniform(points) - 0.5) * 10 ** (55 * _uniform(points)[:, :1] - 40),
    "not finite": _spoiled,
}


def squared_distances(queries, positions):
    """As the library forms them: added in turn in the positions' type, and then rounded to float32."""
    return sum((queries[:, None] - positions).square().unbind(-1)).float()


def all_pairs(positions, k, queries=None, *, radius=None, batch=None, query_batch=None, include_self=True):
    """What `sidelong.nearest_neighbors` gives."""
    asking, asking_batch = (positions, batch) if queries is None else (queries, query_batch)
    squares = squared_distances(asking, positions)
    allowed = asking.isfinite().all(1)[:, None] & positions.isfinite().all(1)
    if batch is not None:
        allowed &= asking_batch[:, None] == batch
    if radius is not None:
        allowed &= squares.sqrt() <= radius
    if not include_self and queries is None:
        allowed.fill_diagonal_(False)
    squares = torch.nn.functional.pad(squares.masked_fill(~allowed, torch.inf), (0, k), value=torch.inf)
    squares, index = (x[:, :k] for x in squares.sort(dim=1, stable=True))
    return index.masked_fill(squares.isinf(), -1), squares.sqrt()


def farthest_one_by_one(positions, counts, batch):
    """What `sidelong.farthest_points` gives."""
    samples = []
    for cloud, count in enumerate(counts):
        is_free = (batch == cloud) & positions.isfinite().all(1)
        nearest = torch.full((len(positions),), torch.inf, device=positions.device)
        for _ in range(count):
            samples.append(int(nearest.masked_fill(~is_free, -1).argmax()) if is_free.any() else -1)
            if samples[-1] >= 0:
                is_free[samples[-1]] = False
                nearest = nearest.minimum(squared_distances(positions[samples[-1:]], positions)[0])
    return torch.tensor(samples, dtype=torch.int64, device=positions.device)
