"""Results as sentences and tables."""

from dro_transformer.report.text.certificate import certificate_headline
from dro_transformer.report.text.tables import (
    comparison_notes,
    comparison_tables,
    rmse_cells,
    rmse_remark,
)
from dro_transformer.report.text.words import counted, describe_problem
