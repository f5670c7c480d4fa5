"""The records that launchers hand to kernels: rows of int64, declared here once for C++, Triton and Python."""

from enum import IntEnum

import torch


class Operand(IntEnum):
    """A tensor of one or two dimensions."""

    address = 0
    size = 1
    inner = 2  # The second dimension, or 1.
    stride = 3  # Of the first dimension, in elements.
    dtype = 4
    form = 5  # Dimensions and device in one number; -1 if a kernel cannot read the tensor.


class Feature(IntEnum):
    """What is fixed about one lookup. The first four are operand numbers, -1 for none."""

    table = 0
    ids = 1
    offsets = 2
    factors = 3
    mode = 4
    weighting = 5
    padding = 6
    reads_padding = 7
    width = 8
    format = 9
    result_format = 10
    rounded = 11
    variant = 12
    closed = 13  # Whether the offsets end with the last bag's stop.
    result = 14
    stacked = 15
    key = 16  # The row of a matrix of offsets, or -1 for a vector.


class Place(IntEnum):
    """Where one lookup's result, or that result's gradient, lies in this call. Address 0 skips the lookup."""

    bags = 0
    address = 1
    stride = 2  # In bytes.
    winners = 3  # For max pooling: int32 [bags, width], each column's winning place in its bag, or -1.
    items = 4  # For one value an id, such as the gradient of its factor.


class Sink(IntEnum):
    """Where one table's gradient goes. Address 0 skips the table."""

    first = 0  # Its features are members[first : first + features].
    features = 1
    address = 2
    rows = 3  # For the row numbers of a sparse gradient; 0 for a dense one.
    count = 4  # Set by the kernel: how many rows it wrote.


class Touched(IntEnum):
    """One table's sparse gradient, in a block of memory that holds those of many."""

    table = 0
    width = 1
    dtype = 2
    count = 3  # Of its rows.
    numbers = 4  # Where those start in the block, in bytes.
    values = 5


class Update(IntEnum):
    """One table's part in an optimizer step. The first six are operand numbers, -1 for none."""

    table = 0
    values = 1
    rows = 2  # None for a dense gradient.
    first_state = 3
    second_state = 4
    squares = 5  # For row-wise Adagrad on some of the columns: each touched row's mean square over all of them.
    first_row = 6  # Of a shard, in the numbering of `rows`.
    first_column = 7
    seed = 8  # 32 bits for stochastic rounding, or -1 to round to the nearest.


class Setting(IntEnum):
    """The float64 settings of one table's update."""

    rate = 0
    eps = 1
    beta1 = 2
    beta2 = 3
    sign = 4  # Of the gradient.
    decay = 5  # How much of the weight is added to the gradient, or for Adam to the update.


class Mode(IntEnum):
    sum = 0
    mean = 1
    max = 2


class Weighting(IntEnum):
    none = 0
    scale = 1
    mask = 2
    order = 3


class Rule(IntEnum):
    sgd = 0
    adagrad = 1
    row_wise_adagrad = 2
    adam = 3


class Format(IntEnum):
    """torch's own numbers for its types, and one more for 4-bit rows."""

    uint8 = 0
    int32 = 3
    int64 = 4
    float16 = 5
    float32 = 6
    float64 = 7
    bool = 11
    bfloat16 = 15
    uint4 = 100


RECORDS = (Operand, Feature, Place, Sink, Touched, Update)
CHOICES = (Mode, Weighting, Rule, Format, Setting)

FORMATS = {getattr(torch, format.name): format for format in Format if format is not Format.uint4}
