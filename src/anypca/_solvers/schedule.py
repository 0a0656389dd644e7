"""When an iteration tests its convergence, and when it gives up."""

import math

from anypca._solvers.costs import Operator, eigh_cost


class Schedule:
    """Decides when convergence is worth testing, and when to give up."""

    def __init__(self, operator: Operator, block: int, budget: float, count: int) -> None:
        self.operator, self.block, self.budget = operator, block, budget
        self.step, self.spent = 0, 0.0
        self.last: tuple[int, float] | None = None
        self.next_check = self._wait(0.6 * operator.steps(count, block), 3 * count + block, count)

    def _wait(self, steps: float, used: int, count: int) -> float:
        """Return the steps until the next test: up to `steps`, if tests are dear beside them."""
        operator = self.operator
        check = eigh_cost(used, used, operator.double, operator.costs) + 30 * operator.costs.call
        return min(steps, 24 * check / operator.step_cost(self.block, used))

    def is_due(self, used: int, count: int) -> bool:
        self.step += 1
        self.spent += self.operator.step_cost(self.block, used)
        return self.step >= self.next_check and (used > count or self.step % 4 == 0)

    def record(self, error: float, used: int, count: int) -> bool:
        """Note the result of a test, and tell whether going on is still the cheapest way."""
        operator, block = self.operator, self.block
        expected = operator.steps(count, block)
        left = max(1.0, expected - self.step)
        if math.isfinite(error):
            left = min(left, math.log(error) / 1.5) if self.step < expected else math.log(error)
            if self.last and self.step > 0.6 * expected:
                # Convergence speeds up, so the rate so far overstates what is left.
                rate = (math.log(self.last[1]) - math.log(error)) / (self.step - self.last[0])
                left = math.log(error) / (1.3 * max(rate, 0.08))
            self.last = (self.step, error)
        to_finish = left * operator.step_cost(block, used)
        if count > used:
            to_finish = max(to_finish, operator.krylov_cost(count, block) - self.spent)
        self.next_check = self.step + self._wait(min(left, 0.5 * self.step + 1), used, count)
        return to_finish <= self.budget and self.spent <= 1.5 * self.budget
