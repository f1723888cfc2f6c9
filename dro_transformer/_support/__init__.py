"""What every folder needs: errors, checks, limits, files, options, progress and interrupts."""

from dro_transformer._support.arrays import (
    Array,
    Bools,
    Floats,
    Ids,
    Ints,
    Levels,
    Seed,
    Singles,
    collapsed,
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
    default_threads,
)
from dro_transformer._support.checks import (
    at_most,
    finite_array,
    generator,
    instance_of,
    normalized_weights,
    one_of,
    per_coordinate,
    probability,
    real_number,
    whole_number,
)
from dro_transformer._support.cluster import CLUSTER_LOST, connect
from dro_transformer._support.errors import (
    DROWarning,
    InputError,
    LimitError,
    MissingExtraError,
    warn,
)
from dro_transformer._support.extras import require_extra
from dro_transformer._support.files import (
    PathLike,
    atomic_write,
    decode_text,
    open_archive,
    read_arrays,
    readable_file,
    save_archive,
    to_json,
    write_text,
)
from dro_transformer._support.limits import (
    MAX_FILE_BYTES,
    format_bytes,
    format_count,
    format_duration,
    require_memory,
)
from dro_transformer._support.options import Options, Run
from dro_transformer._support.origin import (
    NOTHING,
    ORIGINS,
    Choice,
    Fingerprints,
    Origin,
    Seen,
    combined_origin,
    marked,
    origin_of,
    seen_by,
)
from dro_transformer._support.overflow import exponential, log_product, logarithm, product
from dro_transformer._support.pickling import FieldsOnly
from dro_transformer._support.rows import as_words, distinct_rows
