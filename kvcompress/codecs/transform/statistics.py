"""Calibration's running sums, and the transform that they give."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import torch
from torch.nn.functional import pad

from kvcompress.codecs.transform.basis import Basis
from kvcompress.codecs.transform.edges import recency
from kvcompress.codecs.transform.matrices import by_blocks
from kvcompress.codecs.transform.rows import Ropes, rows_of, sink_count
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError
from kvcompress.core.layout import Layout, span
from kvcompress.core.tensors import is_finite

# The least weight of any direction, as a share of its layer's mean, so that no error is free.
_FISHER_FLOOR = 0.03
# Spreads under this share of the largest are rounding noise, or directions that the samples missed.
_SPREAD_FLOOR = 1e-5
_WIDEST_IN_DOUBLE = 4096
# A token with less than this share of the mean gradient energy is mostly rounding, and is not scaled up further.
_FAINTEST_TOKEN = 1e-3
# As a share of the text's median. Keeps the logarithm from being ruled by tokens that nothing read.
_LEAST_IMPORTANCE = 0.3
_IMPORTANCE_SHARE, _TOKENS_PER_SLOPE = 1 / 6, 100
# Times the text's median. Tokens beyond it get finer steps of their own, and so do not set their group's.
_MOST_IMPORTANCE = 20
# Other tokens can turn into sinks, as a repeat of the first does. So the sink is learnt too, as a most important token.
_SINK_COPIES, _SINK_LOG_IMPORTANCE = 3, 7
# Errors in the leading components are alike from token to token, and attention does not average them out.
_FAVOURED_SHARE, _FAVOUR = 1 / 5, 1 / 8
_STRIP = 1024


class _Moments(NamedTuple):
    """Sums over rows, around the first rows' mean, which keeps float32 accurate."""

    rows: torch.Tensor  # [1]: how many
    centre: torch.Tensor
    sum: torch.Tensor
    products: torch.Tensor  # only the lower triangle is complete
    importance: torch.Tensor  # [3]: tokens with gradients, their energy, and their log importance
    with_importance: torch.Tensor  # [2, width]: those tokens' rows, plain and times their log importance
    recency: torch.Tensor  # [2]: its products with log importance, and with itself

    @classmethod
    def around(cls, centre: torch.Tensor) -> Self:
        zeros, width = centre.new_zeros, len(centre)
        return cls(torch.tensor([0]), centre, zeros(width), zeros(width, width), zeros(3), zeros(2, width), zeros(2))

    def add(self, rows: torch.Tensor, sinks: torch.Tensor, energies: torch.Tensor | None) -> None:
        """`energies` is `[tokens]`: those of the rows' gradients."""
        rows = rows - self.centre
        if energies is not None:
            median = energies.median().clamp_min(1e-30)
            # Texts are not brought to one level, so that a kind of text that is easily disturbed gets finer steps.
            logs = ((energies + _LEAST_IMPORTANCE * median) * len(rows)).log()
            near = torch.from_numpy(recency(range(len(rows)), len(rows))).to(logs)
            self.recency.add_(torch.stack([logs, near]) @ (near - near.mean()))
            rows = torch.cat([rows, (sinks - self.centre).repeat(_SINK_COPIES, 1)])
            logs = pad(logs, (0, len(rows) - len(logs)), value=float(logs.mean()) + _SINK_LOG_IMPORTANCE)
            energy = energies.clamp_max(_MOST_IMPORTANCE * median).sum()
            self.importance.add_(torch.stack([logs.new_tensor(len(logs)), energy, logs.sum()]))
            self.with_importance.add_(torch.stack([rows.sum(0), logs @ rows]))
        self.rows.add_(len(rows))
        self.sum.add_(rows.sum(0))
        for first in range(0, len(self.centre), _STRIP):
            stop = first + _STRIP
            self.products[first:stop, :stop].addmm_(rows[:, first:stop].T, rows[:, :stop])

    def result(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]:
        """The rows' mean, their covariance, theirs with log importance, and the mean energy of their gradients."""
        offset, (tokens, energy, logs) = self.sum / int(self.rows), self.importance.tolist()
        covariance = self.products.tril().add_(self.products.tril(-1).T).div_(int(self.rows))
        plain, with_logs = self.with_importance / (tokens := max(tokens, 1))
        with_importance = with_logs - logs / tokens * plain
        return self.centre + offset, covariance.addr_(offset, offset, alpha=-1), with_importance, energy / tokens


class Statistics:
    """Takes caches and their gradients one at a time; its size does not depend on how many.

    `shape` lists the model's layers that have per-token tensors, and `groups` those that are coded together.
    It keeps matrices only for the groups whose numbers are `owned`, by default all.
    """

    def __init__(
        self, shape: Layout, groups: list[tuple[int, ...]], ropes: Ropes, owned: Collection[int] | None = None
    ) -> None:
        self.owned = range(len(groups)) if owned is None else owned
        self._widths = {index: layer.row_width for index, layer in shape.layers.items()}
        self._head_widths = {index: layer.row_width // layer.heads for index, layer in shape.layers.items()}
        self.shape, self.groups, self.ropes = shape, groups, ropes
        self._moments: dict[int, _Moments] = {}
        self._fisher: dict[int, torch.Tensor] = {}  # [heads, n, n]
        self._gradient_tokens, self._energy = 0, 0.0

    @property
    def weighted(self) -> bool:
        """With no gradients, errors count alike in every direction."""
        return self._gradient_tokens > 0

    def sums(self) -> dict[str, torch.Tensor]:
        """All that `add` has changed, without a copy."""
        sums = {"gradients": torch.tensor([self._gradient_tokens, self._energy], dtype=torch.float64)}
        for number, moments in self._moments.items():
            sums |= {f"moments.{number}.{name}": tensor for name, tensor in moments._asdict().items()}
        return sums | {f"fisher.{index}": matrix for index, matrix in self._fisher.items()}

    def restore(self, sums: Mapping[str, torch.Tensor]) -> None:
        tokens, self._energy = sums["gradients"].tolist()
        self._gradient_tokens = int(tokens)
        self._fisher = {index: sums[name] for index in self._widths if (name := f"fisher.{index}") in sums}
        self._moments = {
            number: _Moments(*(sums[f"moments.{number}.{name}"] for name in _Moments._fields)) for number in self.owned
        }

    def discard(self, number: int) -> None:
        """Frees a group's sums."""
        del self._moments[number]
        for index in self.groups[number]:
            self._fisher.pop(index, None)

    def add(self, cache: KVCache, gradients: Iterable[KVCache] = ()) -> None:
        """Each gradient is that of the log-probability of labels sampled from the model, with respect to the cache."""
        drawn: dict[int, list[torch.Tensor]] = {number: [] for number in self.owned}
        for gradient in gradients:
            for number, energies in self._add_gradient(gradient):
                drawn[number].append(energies)
        for number, sinks, rows in self._rows(cache):
            if number not in self._moments:
                self._moments[number] = _Moments.around(rows.mean(0))
            self._moments[number].add(rows, sinks, torch.stack(drawn[number]).mean(0) if drawn[number] else None)

    @torch.no_grad()
    def _add_gradient(self, gradient: KVCache) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields each token's energy in each group."""
        # A few tokens have most of a gradient. With every token made to count alike, far more directions are seen.
        energies = torch.zeros(gradient.tokens, dtype=torch.float64)
        for layer in gradient.layers.values():
            for tensor in layer.tensors.values():
                energies[gradient.tokens - tensor.shape[1] :] += tensor.float().square().sum((0, 2)).cpu()
        energies = energies[sink_count(gradient.layout) :]
        if not energies.isfinite().all():
            raise InputError("the model's gradients have NaN or infinity; try --dtype float32")
        if not energies.any():
            return
        self._gradient_tokens, self._energy = (
            self._gradient_tokens + len(energies),
            self._energy + float(energies.sum()),
        )
        weights = 1 / (energies + _FAINTEST_TOKEN * energies.mean())
        weights = (weights / (weights * energies).mean()).sqrt().float()
        for number, _, rows in self._rows(gradient):
            yield number, rows.square().sum(1)
            group, rows = self.groups[number], rows * weights[len(weights) - len(rows) :, None].to(rows.device)
            for index, part in zip(group, rows.split([self._widths[index] for index in group], 1), strict=True):
                heads = part.unflatten(1, (-1, self._head_widths[index])).transpose(0, 1)
                self._fisher[index] = self._fisher.get(index, 0) + heads.mT @ heads

    @torch.no_grad()
    def _rows(self, cache: KVCache) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each group's number, its sink's row if it has one, and its other rows."""
        for number in self.owned:
            group = self.groups[number]
            block = cache.select(layers=group, start=cache.layout.positions(group[0]).start)
            rows, sinks = rows_of(block, self.ropes), sink_count(block.layout)
            if not is_finite(rows):
                raise InputError(f"the model gave NaN or infinity in layers {span(group)}; try --dtype float32")
            yield number, rows[:sinks], rows[sinks:]

    @torch.no_grad()
    def fit(self, number: int) -> dict[str, torch.Tensor]:
        """One group's tensors for the profile, with every component."""
        moments = self._moments[number]
        mean, covariance, with_importance, energy = moments.result()
        tensors: dict[str, torch.Tensor] = {}
        at = 0
        for index, (axes, scales) in self._weightings(number, energy, mean.device):
            part, weighting = slice(at, at + scales.numel()), (axes.float() * scales[..., None]).mT
            covariance[part] = by_blocks(covariance[part].T, weighting).T
            covariance[:, part] = by_blocks(covariance[:, part], weighting)
            with_importance[None, part] = by_blocks(with_importance[None, part], weighting)
            named = {"mean": mean[part].clone(), "axes": axes.flatten(0, 1), "scales": scales.flatten()}
            tensors |= {f"layers.{index}.{name}": tensor for name, tensor in named.items()}
            at = part.stop

        variances, basis = torch.linalg.eigh(covariance if len(mean) > _WIDEST_IN_DOUBLE else covariance.double())
        deviations, basis = variances.flip(0).float().clamp_min(0).sqrt(), basis.flip(1).T.float()
        deviations = deviations.clamp_min(max(_SPREAD_FLOOR * float(deviations[0]), 1e-20))
        gains = (deviations / deviations[int(_FAVOURED_SHARE * len(mean))]).clamp_min(1) ** (_FAVOUR * self.weighted)
        # Components are uncorrelated, so each one's least-squares slope stands alone. Only the first are well known.
        slopes = basis @ with_importance / deviations / deviations / gains
        slopes[min(int(_IMPORTANCE_SHARE * len(mean)), int(moments.rows) // _TOKENS_PER_SLOPE) :] = 0
        named = {
            "spreads": (INDICES_PER_OCTAVE * (deviations * gains).log2()).round().short(),
            "importance": slopes,
            "edge_slope": (moments.recency[:1] / moments.recency[1].clamp_min(1e-30)).clamp_min(0),
        }
        tensors |= {f"groups.{number}.{name}": tensor for name, tensor in named.items()}
        tensors |= Basis.of(basis.div_(gains[:, None])).tensors(number)
        return {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}

    def _weightings(
        self, number: int, energy: float, device: torch.device
    ) -> Iterator[tuple[int, tuple[torch.Tensor, torch.Tensor]]]:
        """By layer, of each head's Fisher matrix: `[heads, n, n]` eigenvectors, and `[heads, n]` roots of eigenvalues.

        The matrices have only their directions from the sums. The group's `energy` gives steps the units of KL.
        """
        group = self.groups[number]
        if not self.weighted:
            for index in group:
                ones = torch.ones(self._widths[index], device=device).view(-1, self._head_widths[index])
                yield index, (ones.diag_embed().half(), ones)
            return
        trace = max(sum(float(self._fisher[index].diagonal(0, 1, 2).sum()) for index in group), 1e-30)
        # A layer that no probe happened to read still gets some weight.
        least = 1e-4 * self._energy / self._gradient_tokens / sum(self._widths.values())
        for index in group:
            energies, axes = torch.linalg.eigh(self._fisher[index].double() * (energy / trace))
            floor = _FISHER_FLOOR * max(float(energies.mean()), least, 1e-30)
            yield index, (axes.mT.half(), (energies.clamp_min(0) + floor).sqrt().float())
