# The C++ core. Its headers, in csrc/, describe each call. Arrays are passed by address.
import enum
from collections.abc import Callable, Sequence
from typing import Any

BLOCK: int
CHANNELS: int
HUGE_PAGE: int
MESSAGE_BYTES: int

class Segment:
    def __init__(self, fd: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @staticmethod
    def create(size: int, /) -> int: ...
    def commit(self, offset: int, size: int, /) -> None: ...
    def commit_huge_page(self, offset: int, /) -> bool: ...
    def remap(self, shared: bool) -> None: ...
    @property
    def fd(self) -> int: ...
    @property
    def size(self) -> int: ...

class Broken(Exception): ...

class Fault(enum.Enum):
    NONE = 0
    DIED = 1
    EXITED = 2
    LATE = 3
    RAISED = 4
    MISMATCHED = 5
    UNMATCHED = 6
    GAVE_UP = 7

class ControlGroup:
    def __init__(self, segment: Segment, rank: int, size: int, /) -> None: ...
    @staticmethod
    def segment_size(size: int, /) -> int: ...
    def exchange(
        self,
        call: bytes,
        payload: bytes,
        timeout: float,
        draining: GradientSum | None,
        threads: int,
    ) -> list[tuple[str, bytes]]: ...
    def check(self) -> None: ...
    def abort(self, reason: bytes, /) -> None: ...
    def leave(self) -> None: ...
    def last_call(self, peer: int, /) -> str: ...
    def status(self, peer: int, /) -> dict[str, Any]: ...

class Dtype(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT64 = 2
    FLOAT16 = 3

class GradientSum:
    def __init__(
        self,
        control: ControlGroup,
        segment: Segment,
        targets: Sequence[tuple[int, int, Dtype]],
        chunk: int,
        ordered: bool,
        /,
    ) -> None: ...
    @staticmethod
    def segment_size(
        targets: Sequence[tuple[int, int, Dtype]], chunk: int, ranks: int, /
    ) -> int: ...
    def advance(self, micro_step: int, /) -> None: ...
    def finish(self) -> None: ...
    def submit(
        self,
        target: int,
        dense: int,
        rows: int,
        row_values: int,
        row_count: int,
        row_length: int,
        scale: float,
        threads: int,
        /,
    ) -> int: ...
    def take_added(self) -> list[int]: ...
    def drain(self, threads: int, /) -> None: ...
    def relieve(self, limit: int, patience: float, threads: int, /) -> bool: ...
    def flush(self, timeout: float, threads: int, /) -> None: ...
    def filled(self) -> list[int]: ...
    def reset(self) -> None: ...

class AdamSettings:
    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
        step: float,
    ) -> None: ...

class SgdSettings:
    def __init__(
        self,
        lr: float,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        first_step: bool,
    ) -> None: ...

class Update:
    def __init__(
        self,
        dtype: Dtype,
        master: int,
        weight: int,
        gradient: int,
        scale: float,
        state: Sequence[int],
        /,
    ) -> None: ...

def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def adam(update: Update, settings: AdamSettings, count: int, threads: int, /) -> None: ...
def sgd(update: Update, settings: SgdSettings, count: int, threads: int, /) -> None: ...
def accumulate(
    dtype: Dtype,
    sum: int,
    gradient: int,
    scale: float,
    overwrite: bool,
    count: int,
    threads: int,
    /,
) -> None: ...
def square_blocks(dtype: Dtype, sum: int, squares: int, count: int, threads: int, /) -> None: ...
def sum_in_order(values: int, count: int, /) -> float: ...
def keep_freed_memory(grow: bool) -> bool: ...
def use_huge_pages(begin: int, end: int, /) -> None: ...
def time_waits(on: bool, /) -> None: ...
def time_waited() -> int: ...
def merge_slivers() -> None: ...
def release_freed_memory() -> None: ...

class Kind(enum.Enum):
    BARRIER = 0
    ALL_REDUCE = 1
    REDUCE = 2
    REDUCE_SCATTER = 3
    BROADCAST = 4
    SCATTER = 5
    GATHER = 6
    ALL_GATHER = 7
    ALL_TO_ALL = 8
    SYMMETRIC_EMPTY = 9
    SEND = 10
    RECV = 11
    WAIT_SIGNAL = 12

class Op(enum.Enum):
    NONE = 0
    SUM = 1
    AVG = 2
    PREMUL_SUM = 3
    PRODUCT = 4
    MIN = 5
    MAX = 6
    BAND = 7
    BOR = 8
    BXOR = 9

class Element(enum.Enum):
    OPAQUE = 0
    BOOL = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    UINT32 = 6
    INT32 = 7
    UINT64 = 8
    INT64 = 9
    FLOAT32 = 10
    FLOAT64 = 11
    FLOAT16 = 12
    BFLOAT16 = 13
    FLOAT8_E4M3FN = 14
    FLOAT8_E5M2 = 15

class Buffer:
    def __init__(self, address: int, size: int, /) -> None: ...
    @staticmethod
    def join(parts: Sequence[Buffer], /) -> Buffer: ...
    @property
    def size(self) -> int: ...
    def digest(self) -> int: ...
    def slice(self, offset: int, size: int, /) -> Buffer: ...
    def copy_to(self, other: Buffer, /) -> None: ...
    def memory(self) -> memoryview | None: ...

class Call:
    kind: Kind
    root: int
    tag: int
    op: Op
    element: Element
    factor: float
    timeout: float
    source: int
    def given_to(self, peer: int, /) -> Buffer: ...
    def taken_from(self, peer: int, /) -> Buffer: ...
    def signature(self) -> int: ...
    def balance(self) -> int: ...
    def describe(self) -> str: ...
    def protect_inputs(self) -> None: ...

class CallBuilder:
    timeout: float
    def __init__(
        self,
        rank: int,
        global_ranks: Sequence[int],
        dtypes: Sequence[tuple[object, str, int, Element, bool]],
        tensor_types: Sequence[type],
        strided: object,
        no_timeout: object,
        ops: Sequence[Op],
        library_paths: Sequence[str],
    ) -> None: ...
    def build(
        self,
        kind: Kind,
        inputs: list[Any],
        outputs: list[Any],
        options: object,
        input_splits: Sequence[int] | None,
        output_splits: Sequence[int] | None,
        peer: int | None,
        tag: int,
    ) -> Call | None: ...

class FastPath:
    open: bool
    def __init__(
        self,
        builder: CallBuilder,
        communicator: Communicator,
        slow_path: Callable[..., object],
        finished: object,
        profiler: dict[str, object],
        /,
    ) -> None: ...
    def launch(
        self,
        kind: Kind,
        inputs: list[Any],
        outputs: list[Any],
        options: object,
        input_splits: Sequence[int] | None = None,
        output_splits: Sequence[int] | None = None,
    ) -> Any: ...

class Limits:
    slot: int
    sliced: int
    mapped: int
    direct: int
    ring: int
    eager: int

class Communicator:
    def __init__(
        self, segment: Segment, rank: int, global_ranks: Sequence[int], limits: Limits, /
    ) -> None: ...
    @staticmethod
    def segment_size(size: int, limits: Limits, /) -> int: ...
    def connect(self, timeout: float, /) -> None: ...
    def run(self, call: Call, /) -> None: ...
    def start(self, call: Call, /) -> None: ...
    def wait(self, call: Call, limit: float, /) -> bool: ...
    def close(self) -> None: ...
    def phase(
        self,
        kind: Kind,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        root: int = -1,
        tag: int = 0,
        element: Element = Element.OPAQUE,
        op: Op = Op.NONE,
        factor: float = 1.0,
    ) -> Call: ...
    def log(self, call: Call, /) -> None: ...
    def check(self) -> None: ...
    def watch(self, seconds: float, /) -> None: ...
    def abort(self, reason: bytes, fault: Fault, /) -> None: ...
    def give_up(self, awaited: Sequence[int] | None, cause: str) -> None: ...
    def set_note(self, note: str, /) -> None: ...
    def post_verdict(self, text: str, /) -> None: ...
    def verdict(self) -> str | None: ...
    def status(self, peer: int, /) -> dict[str, Any]: ...
    def path_counts(self) -> dict[str, int]: ...
    @property
    def broken(self) -> bool: ...
    @property
    def left(self) -> bool: ...
    @property
    def busy(self) -> bool: ...
    @property
    def direct(self) -> bool: ...

class Region:
    def __init__(self, segment: Segment, communicator: Communicator, id: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @staticmethod
    def signal_bytes(size: int, /) -> int: ...
    def signal(self, peer: int, channel: int, /) -> None: ...
    def wait_signal(self, peer: int, channel: int, timeout: float, /) -> None: ...

def reduce(
    element: Element, op: Op, divisor: int, sources: Sequence[Buffer], target: Buffer, /
) -> None: ...
def fetch_add(element: Element, address: int, value: float, /) -> float: ...
def compare_swap(element: Element, address: int, expected: float, value: float, /) -> float: ...
