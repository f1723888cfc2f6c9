"""The folder of results, and its page."""

from dro_transformer.report.html.folder import earlier_results, results_record, write_report
