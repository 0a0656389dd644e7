"""What work costs on each kind of device."""

from typing import NamedTuple

MB = 2**20
#: The cells to guard for where the work may be large and its size is not known.
ANY_SIZE = 2**31
#: From this width on, BLAS and LAPACK gain from their own threads on a square matrix.
LARGE_WIDTH = 700


class Costs(NamedTuple):
    """A device's overheads, in the float32 operations of a large product that take as long."""

    call: float  #: one small array operation
    stream: float  #: reading one cell from memory
    fetch: float  #: bringing one cell from a file or, to a GPU, from the host
    double: float  #: one float64 operation of a product
    eigen: float  #: per entry of a matrix, on top of the cubic work of its decomposition
    #: Per row of that matrix: a GPU reduces it by one small call after another.
    eigen_row: float = 0.0
    #: How many small matrices are decomposed in the time of one, and up to which size.
    together: float = 1.0
    together_size: int = 0
    #: Under so much arithmetic, float32 products save less than a second attempt would cost.
    trivial: float = 6e6
    #: One float16 operation of a product that is summed in float32; 1 where there is none.
    half: float = 1.0


#: Fitted to `benchmarks/sweep.py` on two cores; `fetch` is that of cached HDF5 files.
CPU_COSTS = Costs(call=2e5, stream=60, fetch=400, double=2, eigen=4000)


class Card(NamedTuple):
    """What matters of a GPU. The default is one that nothing is known of."""

    memory: int = 0
    #: Data-centre cards multiply float64 at half the rate of float32 or better, others at 1/64.
    fast_float64: bool = False
    tensor_cores: bool = False

    @classmethod
    def of(cls, memory: int, capability: tuple[int, int], is_amd: bool) -> "Card":
        """Describe a card by its compute capability, which for AMD is that of its gfx name."""
        major, minor = capability
        if is_amd:
            return cls(memory, major == 9)
        return cls(memory, minor == 0 and 6 <= major <= 10, major >= 7)

    @property
    def block_bytes(self) -> int:
        return min(max(self.memory // 64, 256 * MB), 1024 * MB)

    @property
    def costs(self) -> Costs:
        costs = _DATA_CENTRE if self.fast_float64 else _CONSUMER
        return costs if self.tensor_cores else costs._replace(half=1.0)


#: From the data sheets of an H100 and an RTX 4090, with 10 µs for a call and 12 GB/s for the link.
_DATA_CENTRE = Costs(
    call=5e8, stream=70, fetch=16_000, double=1.2, eigen=2e4, eigen_row=5e8, together=64,
    together_size=512, trivial=2e9, half=0.1,
)  # fmt: skip
_CONSUMER = _DATA_CENTRE._replace(stream=300, double=64, trivial=1e8, half=0.5)
