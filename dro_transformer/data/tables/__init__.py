"""Reading and writing tables."""

from dro_transformer.data.tables.layout import Layout, names_or_numbers
from dro_transformer.data.tables.reading import Trained, read_dataset, read_source
from dro_transformer.data.tables.samples import Inputs, Reading
from dro_transformer.data.tables.spreadsheet import csv_text, write_csv
from dro_transformer.data.tables.table import plain
from dro_transformer.data.tables.writing import (
    prediction_header,
    token_rows,
    write_dataset,
    write_predictions,
)
