"""When an iteration tests its convergence, and when it gives up."""

import math

from anypca._solvers.costs import Operator, eigh_cost

#: The first test comes at this share of the expected steps. Only then is a rate worth reading.
_EARLY = 0.6
#: Small calls in a test, and the tests' worth of work that may be done without one.
_TEST_CALLS, _TESTS_SPARED = 30, 24
#: By how much the logarithm of the error falls in a step: at first, and at the least.
_USUAL_RATE, _LEAST_RATE = 1.5, 0.08
#: Convergence speeds up, so the rate so far understates that to come by this factor.
_SPEEDUP = 1.3
#: An iteration that has cost this multiple of the alternative stops, whatever it promises.
_MAX_OVERRUN = 1.5


class Schedule:
    """Decides when convergence is worth testing, and when to give up."""

    def __init__(self, operator: Operator, block: int, budget: float, count: int) -> None:
        self.operator, self.block, self.budget = operator, block, budget
        self.step, self.spent = 0, 0.0
        self.last: tuple[int, float] | None = None
        self.next_check = self._wait(_EARLY * operator.steps(count, block), 3 * count + block)

    def _wait(self, steps: float, used: int) -> float:
        """Return the steps until the next test: up to `steps`, if tests are dear beside them."""
        operator = self.operator
        check = (
            eigh_cost(used, used, operator.double, operator.costs)
            + _TEST_CALLS * operator.costs.call
        )
        return min(steps, _TESTS_SPARED * check / operator.step_cost(self.block, used))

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
            digits = math.log(error)
            left = min(left, digits / _USUAL_RATE) if self.step < expected else digits
            if self.last and self.step > _EARLY * expected:
                rate = (math.log(self.last[1]) - digits) / (self.step - self.last[0])
                left = digits / (_SPEEDUP * max(rate, _LEAST_RATE))
            self.last = (self.step, error)
        # On a flat floor the error stands still for long, and then falls at once.
        if self.step < (flat := operator.steps_on_noise(count, block)):
            left = min(left, flat - self.step)
        to_finish = left * operator.step_cost(block, used)
        if count > used:
            to_finish = max(to_finish, operator.krylov_cost(count, block) - self.spent)
        self.next_check = self.step + self._wait(min(left, self.step / 2 + 1), used)
        return to_finish <= self.budget and self.spent <= _MAX_OVERRUN * self.budget
