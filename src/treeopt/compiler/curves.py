"""The curves that expressions and links apply, with what is known of their shapes."""

import functools
import math
from collections.abc import Callable

import numpy as np

from treeopt.model import links
from treeopt.problem.operations import Curve

_EVERYWHERE, _FROM_ZERO, _TO_ZERO = (-math.inf, math.inf), (0.0, math.inf), (-math.inf, 0.0)


def _log_slope(base: float, shift: float, x: np.ndarray) -> np.ndarray:
    return 1 / ((x + shift) * math.log(base))


def _logarithm(function: np.ufunc, base: float, shift: float = 0.0) -> Curve:
    slope = functools.partial(_log_slope, base, shift)
    return Curve(function, slope, concave=_EVERYWHERE, least=0.0 - shift)


def _sigmoid_slope(x: np.ndarray) -> np.ndarray:
    return links.sigmoid(x) * links.sigmoid(-x)


def _power(factor: float, exponent: float, x: np.ndarray) -> np.ndarray:
    return factor * x**exponent


@functools.cache
def power(exponent: float) -> Curve:
    """For a positive exponent. Only a whole one applies to negative numbers."""
    function = functools.partial(_power, 1.0, exponent)
    slope = functools.partial(_power, exponent, exponent - 1)
    if exponent % 2 == 0:
        return Curve(function, slope, convex=_EVERYWHERE, is_rising=False)
    if exponent % 2 == 1:
        return Curve(function, slope, convex=_FROM_ZERO, concave=_TO_ZERO)
    if exponent < 1:
        return Curve(function, slope, concave=_EVERYWHERE, least=0.0)
    return Curve(function, slope, convex=_EVERYWHERE, least=0.0)


def _root_of_square(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(x, 0.0))


NAMED = {
    "exp": Curve(np.exp, np.exp, convex=_EVERYWHERE),
    "expm1": Curve(np.expm1, np.exp, convex=_EVERYWHERE),
    "log": _logarithm(np.log, math.e),
    "log10": _logarithm(np.log10, 10),
    "log1p": _logarithm(np.log1p, math.e, 1.0),
    "log2": _logarithm(np.log2, 2),
    "sqrt": power(0.5)._replace(function=np.sqrt),
}
INVERSES: dict[object, Callable[[np.ndarray], np.ndarray]] = {
    np.exp: np.log,
    np.expm1: np.log1p,
    np.log: np.exp,
    np.log10: functools.partial(np.power, 10.0),
    np.log1p: np.expm1,
    np.log2: np.exp2,
    np.sqrt: np.square,
}
SIGMOID = Curve(links.sigmoid, _sigmoid_slope, convex=_TO_ZERO, concave=_FROM_ZERO)
SOFTPLUS = Curve(links.softplus, links.sigmoid, convex=_EVERYWHERE)
# The root of a sum of squares, which is never negative, though its interval may not show that.
LENGTH = Curve(_root_of_square, power(0.5).derivative, concave=_FROM_ZERO)


def _share_slope(x: np.ndarray) -> np.ndarray:
    return links.share_against(x) ** 2


_LINKS: dict[object, Curve] = {
    links.exp: NAMED["exp"],
    links.expm1: NAMED["expm1"],
    links.sigmoid: SIGMOID,
    links.softplus: SOFTPLUS,
    links.share_against: Curve(links.share_against, _share_slope, convex=_TO_ZERO),
}


def of_link(link: links.Link) -> Curve:
    """Of any other link it is known only that it never falls."""
    if isinstance(link, links.Log):
        return Curve(link, link.slope, concave=_FROM_ZERO)
    return next((curve for known, curve in _LINKS.items() if link is known), Curve(link))
