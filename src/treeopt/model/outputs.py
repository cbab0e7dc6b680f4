"""The way from a model's scores to one predicted number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from treeopt.model import links
from treeopt.model.links import Link


class Output(NamedTuple):
    """One predicted number: `link(weights @ scores)`, or one class of `softmax(scores)`."""

    weights: np.ndarray  # (scores,)
    link: Link | None = None  # never falling; None is the identity
    softmax: int | None = None  # the class's score; then `weights` and `link` do not apply

    def evaluate(self, scores: np.ndarray) -> np.ndarray:
        """The prediction for scores of shape (..., scores)."""
        if self.softmax is not None:
            return links.softmax(scores)[..., self.softmax]
        total = scores @ self.weights
        return total if self.link is None else self.link(total)

    def highest(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """A bound above the prediction for scores within these ends; with them swapped, below."""
        return self.evaluate(np.where(self.weights > 0, high, low))


class Blend(NamedTuple):
    """A prediction that is no function of one sum of trees: `link(sum of members)`.

    A mean of several boosted classifiers' probabilities is one. No member is a softmax.
    """

    members: "tuple[Output | Blend, ...]"
    link: Link | None = None  # never falling

    def evaluate(self, scores: np.ndarray) -> np.ndarray:
        return self.highest(scores, scores)

    def highest(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self.linked(reduce(np.add, (member.highest(low, high) for member in self.members)))

    def linked(self, total: np.ndarray) -> np.ndarray:
        return total if self.link is None else self.link(total)


AnyOutput = Output | Blend


def is_linear(output: AnyOutput) -> bool:
    return isinstance(output, Output) and output.link is None and output.softmax is None


def combinations(output: AnyOutput) -> list[np.ndarray]:
    """The weights of each sum of scores that an output is a function of."""
    if isinstance(output, Blend):
        return [weights for member in output.members for weights in combinations(member)]
    return [output.weights] if output.softmax is None else list(np.eye(len(output.weights)))


def through(link: Link, output: AnyOutput) -> AnyOutput:
    """A function that never falls, applied to an output."""
    output = without_softmax(output)
    return output._replace(link=link if output.link is None else links.Chain(output.link, link))


def weighted_sum(terms: Iterable[tuple[float, AnyOutput]], constant: float = 0.0) -> AnyOutput:
    """A sum of outputs, each times a number. It is a blend only if it has to be."""
    members = [_times(factor, without_softmax(output)) for factor, output in terms]
    members = [own for member in members for own in _addends(member)]
    linear = [own.weights for own in members if isinstance(own, Output) and own.link is None]
    members = [own for own in members if not is_linear(own)]
    if linear:
        members.append(Output(sum(linear[1:], linear[0])))
    # Links of the same sum of trees add up to one link.
    alike: dict[object, list[AnyOutput]] = {}
    for index, own in enumerate(members):
        alike.setdefault(tuple(own.weights) if isinstance(own, Output) else index, []).append(own)
    members = [
        first._replace(link=links.Sum(tuple(own.link for own in (first, *rest)))) if rest else first
        for first, *rest in alike.values()
    ]
    total = members[0] if len(members) == 1 else Blend(tuple(members))
    return through(links.Affine(1.0, constant), total) if constant else total


def softmax_of(levels: Sequence[AnyOutput]) -> list[AnyOutput]:
    """The probabilities of classes whose logarithms are these levels, but for a shared constant."""
    return [_class_share(levels, index) for index in range(len(levels))]


def without_softmax(output: AnyOutput) -> AnyOutput:
    """The same output in terms of sums and links."""
    if isinstance(output, Blend) or output.softmax is None:
        return output
    return _class_share([Output(row) for row in np.eye(len(output.weights))], output.softmax)


def with_weights(output: AnyOutput, change: Callable[[np.ndarray], np.ndarray]) -> AnyOutput:
    """The output on other scores, given how a combination of the old ones is written in those."""
    output = without_softmax(output)
    if isinstance(output, Output):
        return output._replace(weights=change(output.weights))
    return output._replace(members=tuple(with_weights(own, change) for own in output.members))


def _class_share(levels: Sequence[AnyOutput], index: int) -> AnyOutput:
    """A class's probability is 1 / (1 + the sum of the other classes' odds against it)."""
    others = [*levels[:index], *levels[index + 1 :]]
    if len(others) == 1:
        return through(links.sigmoid, weighted_sum([(1, levels[index]), (-1, others[0])]))
    odds = (through(links.exp, weighted_sum([(1, own), (-1, levels[index])])) for own in others)
    return through(links.share_against, weighted_sum((-1, own) for own in odds))


def _addends(output: AnyOutput) -> Iterator[AnyOutput]:
    yield from output.members if isinstance(output, Blend) and output.link is None else [output]


def _times(factor: float, output: AnyOutput) -> AnyOutput:
    """A negative factor goes inside the link as well, so that the link still never falls."""
    link, inner = output.link, factor
    if link is not None and factor != 1:
        link, inner = links.Scaled(link, factor), -1.0 if factor < 0 else 1.0
    if isinstance(output, Output):
        return Output(inner * output.weights, link)
    return Blend(tuple(_times(inner, member) for member in output.members), link)
