"""What every folder needs: errors, checks, limits, files, the budget, L-BFGS, and `compiler/`."""

from dro_transformer._support.arrays import (
    Array,
    Bools,
    Floats,
    Ids,
    Ints,
    Levels,
    Seed,
    Singles,
    as_words,
    collapsed,
    distinct_rows,
    read_only,
)
from dro_transformer._support.betting import (
    least_upper_mean,
    lower_mean,
    upper_mean,
    upper_mean_of_sample,
)
from dro_transformer._support.budget import (
    DEFAULT_MEMORY,
    LEAST_MEMORY,
    WORK_LIMIT,
    Budget,
    OutOfTime,
    Progress,
    ProgressCallback,
    catching_interrupt,
    compiling_for,
    one_blas_thread,
)
from dro_transformer._support.checks import (
    at_most,
    exponential,
    finite_array,
    generator,
    instance_of,
    log_product,
    logarithm,
    normalized_weights,
    one_of,
    per_coordinate,
    probability,
    product,
    real_number,
    whole_number,
)
from dro_transformer._support.errors import (
    MAX_FILE_BYTES,
    DROWarning,
    InputError,
    LimitError,
    MissingExtraError,
    format_bytes,
    format_count,
    format_duration,
    require_extra,
    require_memory,
    warn,
)
from dro_transformer._support.files import (
    PathLike,
    atomic_write,
    decode_text,
    open_archive,
    read_arrays,
    readable_file,
    replace_file,
    save_archive,
    to_json,
    write_text,
)
from dro_transformer._support.lbfgs import lbfgs
