"""Reading and writing tables."""

from dro_transformer.data import plain
from dro_transformer.tables.reading import Inputs, Reading, Trained, read_dataset, read_source
from dro_transformer.tables.table import Layout, names_or_numbers
from dro_transformer.tables.writing import (
    csv_text,
    prediction_header,
    token_rows,
    write_csv,
    write_dataset,
    write_predictions,
)
