"""The accuracy promise and the rounding model, as numbers."""

from typing import Any, NamedTuple

#: The most terms that are added one after another, before the sum joins a wider one.
RUN = 512
#: A column is constant only if its range is within this many `Backend.grain`s.
WIDEST_GRAINS = 4


class Precision(NamedTuple):
    """What one floating-point format promises and what it can hold."""

    bytes: int
    eps: float
    #: A singular value is right to ``relative * itself + absolute * the largest``.
    relative: float
    absolute: float
    #: Relative error of a sum of `RUN` products. Equal terms, as in one-hot or image data, round
    #: the same way each time, which costs up to a sixth of `eps` for each.
    product_error: float
    #: Entries of an axis that are this close count as equally large when its sign is chosen.
    sign_tie: float
    #: Sums of squares within this range neither overflow nor lose digits to underflow.
    smallest_square: float
    largest_square: float
    #: Columns are rescaled by powers of two up to this exponent.
    max_exponent: int

    @property
    def floor(self) -> float:
        """Singular values under this share of the largest are null."""
        return 0.9 * self.absolute

    def slack(self, value: Any, largest: Any) -> Any:
        """Return how far off a singular value may be."""
        return self.relative * value + self.absolute * largest

    def square_slack(self, square: Any, largest_square: Any) -> Any:
        """Return how far off an eigenvalue may be."""
        value = abs(square) ** 0.5
        slack = self.slack(value, largest_square**0.5)
        return slack * (2 * value + slack)

    def sum_error(self, terms: int) -> float:
        """Return the relative error of so many products added one after another, at the worst."""
        return self.product_error * max(terms / RUN, 0.2)

    def beyond(self, fraction: float | None) -> float | None:
        """Return the share of variance that is more than `fraction`, and not by rounding alone."""
        return fraction and fraction + min(4 * self.absolute, (1 - fraction) / 16)

    def trusts_leftover(self, leftover: Any, eps: float) -> Any:
        """Tell whether the discarded share of variance survives its subtraction from the total."""
        return 20 * self.relative * leftover >= eps


SINGLE = Precision(4, 2.0**-23, 5e-5, 1e-6, 1e-5, 2e-4, 1e-22, 1e32, 120)
DOUBLE = Precision(8, 2.0**-52, 1e-9, 1e-12, 2e-14, 1e-7, 1e-200, 1e200, 1000)
#: A scatter matrix that cannot be refined against the rows resolves only half the digits.
ONE_PASS_DOUBLE = DOUBLE._replace(absolute=1e-7)
