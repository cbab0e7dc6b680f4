"""A box in which every constraint holds, and how its sides move outwards."""

import heapq

import numpy as np

from treeopt.compiler.derived import span_of
from treeopt.compiler.formulas import computed
from treeopt.core.clock import Clock
from treeopt.explore.series import Stopped
from treeopt.explore.window.judge import Judge
from treeopt.explore.window.linear import widest_corner
from treeopt.problem.cells import allowed_extent, cell_mask, locate
from treeopt.problem.structure import Points
from treeopt.solve.box import Box
from treeopt.solve.preferred import roundest

_LEAST_MOVE = 1 / 128  # of a feature's range
_HALVINGS = 14


class SafeBox:
    """The ends `low` and `high` of each number, and the cells `inside`. It is always safe."""

    def __init__(self, judge: Judge, ranges: np.ndarray, point: np.ndarray, clock: Clock) -> None:
        """Start from a feasible input. `ranges` has the length of each free number's, else NaN."""
        self._judge, self._ranges, self.clock = judge, ranges, clock
        problem, layout = judge.problem, judge.task.layout
        self._cells, self._kinds, self._feature = problem.cells, layout.kinds, layout.cell_feature
        self._extent = allowed_extent(problem)
        self.low, self.high = np.nan_to_num(self._extent, posinf=0.0, neginf=0.0)
        chosen = np.arange(len(ranges))
        self.low[chosen] = self.high[chosen] = point[chosen]
        self.inside = problem.allowed & (self._feature >= len(ranges))
        self.inside |= cell_mask(self._cells, locate(self._cells, chosen, point[chosen]))
        self._start, self._free = point, np.flatnonzero(~np.isnan(ranges))

    @property
    def width(self) -> float:
        return float(self._share(self._free).min(initial=1.0))

    def stretch(self, lengths: np.ndarray) -> None:
        """Move all the high ends up by these lengths, or as far as is safe."""
        free, high = self._free, self.high.copy()
        high[free] = self._kinds.nearest(free, self.low[free] + lengths[free])
        high[free] = np.minimum(high[free], self._extent[1][free])
        inside = self.inside | (np.isin(self._feature, free) & self._between(self.low, high))
        if self._judge.holds(inside, self.low, high, self.clock):
            self.inside, self.high = inside, high
            return
        for feature in free.tolist():
            self._move(feature, 1, high[feature])

    def balance(self) -> None:
        """Shift the ends within their cells, to share out what the linear constraints leave."""
        free = self._free[~self._kinds.has_step[self._free]]
        slope = self._judge.slopes[:, free]
        if not slope.any():
            return
        slack = self._judge.slack(self.inside, self.low, self.high)[0]
        slack -= (slope * np.where(slope > 0, self.low[free], self.high[free])).sum(axis=1)
        inside = self._judge.problem._replace(allowed=self.inside)
        least, most = (end[free] for end in allowed_extent(inside))
        corner, width = widest_corner(slope, slack, least, most, self._ranges[free])
        if not width > self._share(free).min():
            return
        low, high = self.low.copy(), self.high.copy()
        top = np.minimum(corner + width * self._ranges[free], most)
        low[free], high[free] = self._kinds.snap(free, corner, top)
        inside = self.inside & (self._between(low, high) | ~np.isin(self._feature, free))
        if (low <= high)[free].all() and self._judge.holds(inside, low, high, self.clock):
            self.inside, self.low, self.high = inside, low, high

    def widen(self, growth: float, until_stuck: bool = False) -> None:
        """Lengthen the narrowest interval by a share of itself, again and again.

        With `until_stuck` it ends once `width` can rise no more, and otherwise when no side can
        move. A side that is blocked stays so, because the box only grows.
        """
        queue = [(float(self._share(feature)), feature, [-1, 1]) for feature in self._free.tolist()]
        heapq.heapify(queue)
        while queue:
            share, feature, sides = heapq.heappop(queue)
            distance = self._ranges[feature] * max(growth * share, _LEAST_MOVE)
            distance = max(distance, 1.5 * self._kinds.steps.size[feature])
            ends = {-1: self.low[feature] - distance, 1: self.high[feature] + distance}
            if left := [side for side in sides if self._move(feature, side, ends[side])]:
                heapq.heappush(queue, (float(self._share(feature)), feature, left))
            elif until_stuck and self._share(feature) <= self.width:
                return

    def add_choices(self) -> None:
        """Take in every label, listed value and missing value that is safe."""
        cells, allowed = self._cells, self._judge.problem.allowed
        is_label = cells.categorical[self._feature] | np.isnan(cells.low)
        for feature in np.flatnonzero(np.isnan(self._ranges)).tolist():
            is_derived = feature in self._judge.task.layout.derived
            if not (cells.categorical[feature] or np.isnan(self.low[feature]) or is_derived):
                self._move(feature, -1, -np.inf)
                self._move(feature, 1, np.inf)
        waiting = [np.flatnonzero(is_label & allowed & ~self.inside)]
        self.low[cells.categorical], self.high[cells.categorical] = -np.inf, np.inf
        while waiting:  # Halve each group that is not safe as a whole.
            group = waiting.pop()
            inside = self.inside | cell_mask(cells, group)
            if self._judge.holds(inside, self.low, self.high, self.clock):
                self.inside = inside
            elif len(group) > 1:
                waiting += np.array_split(group, 2)[::-1]

    def finished(self) -> tuple[Box, Points]:
        """The box, and a round input near its centre."""
        cells, feature, kinds = self._cells, self._feature, self._kinds
        layout = self._judge.task.layout
        derived = [index for index in layout.derived if index < len(self._ranges)]
        # The end of a listed part may lie between two of its values.
        least, most = allowed_extent(self._judge.problem._replace(allowed=self.inside))
        ends = np.maximum(self.low, least), np.minimum(self.high, most)
        is_missing = np.isnan(cells.low)
        for index in derived:
            self.low[index], self.high[index] = span_of(layout, index, *ends)
            is_part = np.isin(feature, list(layout.derived[index].features))
            self.inside[is_missing & (feature == index)] = self.inside[is_missing & is_part].any()
        is_derived = np.isin(feature, derived) & ~is_missing
        self.inside = np.where(is_derived, self._between(self.low, self.high), self.inside)
        is_cut = self.inside & ~cells.categorical[feature] & ~np.isnan(cells.low)
        cells = cells._replace(
            low=np.where(is_cut, np.maximum(cells.low, self.low[feature]), cells.low),
            high=np.where(is_cut, np.minimum(cells.high, self.high[feature]), cells.high),
        )
        is_parted = np.append(np.isnan(cells.low), True)
        is_parted[cells.start] = True
        box = Box(cells, is_parted, self.inside, np.zeros(len(self.low), bool))
        low, high = (np.where(cells.categorical, 0.0, end) for end in (self.low, self.high))
        low, high = np.nan_to_num((low, high))
        middle = roundest(low + 0.45 * (high - low), high - 0.45 * (high - low), cells.categorical)
        dummies = [index for own in layout.relations for index in own.dummies]
        middle[dummies] = self._start[dummies]
        x = box.nearest(kinds.nearest(slice(None), middle)).x
        for index in derived:
            x[index] = kinds.stored(index, computed(layout.derived[index], x[None], kinds))[0]
        return box, box.nearest(x)

    def _share(self, feature: np.ndarray | int) -> np.ndarray:
        return (self.high[feature] - self.low[feature]) / self._ranges[feature]

    def _between(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        cells, feature = self._cells, self._feature
        is_between = (cells.high >= low[feature]) & (cells.low <= high[feature])
        return is_between & self._judge.problem.allowed

    def _move(self, feature: int, side: int, target: float) -> bool:
        """Move the low (-1) or high (1) end towards `target`. Say whether nothing stopped it."""
        if self.clock.expired:
            raise Stopped
        ends, cells = self.high if side > 0 else self.low, self._cells
        reach = min(side * self._extent[side > 0][feature], self._linear_reach(feature, side))
        is_clear, reach = side * target < reach, min(side * target, reach)
        if not reach > side * ends[feature]:
            return False
        own = np.array([feature])
        reach = self._kinds.snap(own, *np.array([[-reach], [reach]]))[side > 0][0]
        layout = self._judge.task.layout
        if feature in layout.derived_parts and layout.is_read[feature]:
            return self._move_part(feature, side, reach) and is_clear
        # The cells to pass through, from the one that holds the end now.
        near, far = (cells.low, cells.high) if side > 0 else (cells.high, cells.low)
        path = np.arange(*cells.start[feature : feature + 2])[::side]
        path = path[
            (side * far[path] >= side * ends[feature]) & (side * near[path] <= side * reach)
        ]
        count = self._safe_cells(feature, path)
        self.inside[path[:count]] = True
        ends[feature] = side * min(side * far[path[count - 1]], side * reach)
        return is_clear and count == len(path)

    def _move_part(self, feature: int, side: int, reach: float) -> bool:
        """A derived feature changes within its parts' cells, so their ends move by bisection."""
        safe, unsafe, tried = (self.high if side > 0 else self.low)[feature], reach, reach
        own = self._feature == feature
        for _ in range(_HALVINGS):
            low, high = self.low.copy(), self.high.copy()
            (high if side > 0 else low)[feature] = tried
            inside = np.where(own, self._between(low, high), self.inside)
            has_gap = np.ptp(np.flatnonzero(inside & own)) >= np.count_nonzero(inside & own)
            if not has_gap and self._judge.holds(inside, low, high, self.clock):
                self.inside, self.low, self.high, safe = inside, low, high, tried
            else:
                unsafe = tried
            span = np.array([[0.6, 0.4], [0.4, 0.6]]) @ sorted((safe, unsafe))
            tried = self._kinds.nearest(feature, roundest(span[:1], span[1:], np.zeros(1, bool)))[0]
            if not min(safe, unsafe) < tried < max(safe, unsafe):
                break
        return safe == reach

    def _safe_cells(self, feature: int, path: np.ndarray) -> int:
        """How many cells of a path are safe, by bisection. The first one is."""
        problem = self._judge.problem
        safe, most = 1, int(np.append(problem.allowed[path], False).argmin())
        count, everything = most, np.full(len(self.low), np.inf)
        while safe < most:
            # Only the new slab needs a look. It starts in the last safe cell, to leave no gap.
            slab = cell_mask(self._cells, path[safe - 1 : count])
            slab |= self.inside & (self._feature != feature)
            is_safe = self._judge.predictions_hold(slab, self.low, self.high, self.clock)
            if is_safe and np.isnan(self._ranges[feature]):  # Listed values may have other terms.
                is_own = np.arange(len(self.low)) == feature
                ends = np.where(is_own, (-everything, everything), (self.low, self.high))
                is_safe = (np.add(*self._judge.slack(slab | self.inside, *ends)) >= 0).all()
            safe, most = (count, most) if is_safe else (safe, count - 1)
            count = (safe + most + 1) // 2
        return safe

    def _linear_reach(self, feature: int, side: int) -> float:
        """How far the linear constraints let an end go, times `side`."""
        slope = self._judge.slopes[:, feature]
        if not (is_blocking := side * slope < 0).any() or np.isnan(self._ranges[feature]):
            return np.inf
        slack, rounding = self._judge.slack(self.inside, self.low, self.high)
        # A multiple may lie exactly on a limit, whereas any other number can stay just short.
        slack += rounding if self._kinds.has_step[feature] else -rounding / 16
        end = self.high[feature] if side > 0 else -self.low[feature]
        reach = end + (slack[is_blocking] / np.abs(slope[is_blocking])).min()
        # A round number just beyond is better, if it meets the limits without any allowance.
        rounded, ends = float(f"{reach:.10g}"), np.array((self.low, self.high))
        ends[int(side > 0), feature] = side * rounded
        inside = np.where(self._feature == feature, self._between(*ends), self.inside)
        is_safe = rounded > max(reach, end) and (self._judge.slack(inside, *ends)[0] >= 0).all()
        return rounded if is_safe else reach
