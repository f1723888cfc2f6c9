"""Results as sentences and tables."""

from dro_transformer.report.text.certificate import certificate_summary, format_bound
from dro_transformer.report.text.model import (
    describe_adversary,
    describe_distance_to_floor,
    describe_outcome,
    scores_table,
    worst_case_table,
)
from dro_transformer.report.text.tables import comparison_notes, comparison_tables
from dro_transformer.report.text.words import counted, describe_problem, status_word
