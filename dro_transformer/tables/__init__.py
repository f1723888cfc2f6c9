"""Reading users' tables and ``.npz`` files into datasets, and writing datasets and predictions.

`sources` finds the cells, `table` holds them and parses their numbers, `times` their dates.
`columns` decides what each column is, and `reading` makes the samples.
"""

from dro_transformer.tables.reading import Inputs, Reading, Trained, read_dataset, read_source
from dro_transformer.tables.table import Layout
from dro_transformer.tables.writing import (
    csv_text,
    prediction_header,
    token_rows,
    write_csv,
    write_dataset,
    write_predictions,
)
