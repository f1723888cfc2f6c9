"""Reading and writing tables."""

from dro_transformer.tables.layout import Layout, names_or_numbers
from dro_transformer.tables.reading import Trained, read_dataset, read_source
from dro_transformer.tables.samples import Inputs, Reading
from dro_transformer.tables.spreadsheet import csv_text, write_csv
from dro_transformer.tables.table import plain
from dro_transformer.tables.writing import (
    prediction_header,
    token_rows,
    write_dataset,
    write_predictions,
)
