"""Results as text, tables, figures and an HTML page."""

from dro_transformer.report.certificate import format_bound as format_bound
from dro_transformer.report.ecct import plot_bounds, plot_error_rates, plot_mask
from dro_transformer.report.figures import save_figure as save_figure

__all__ = ["plot_bounds", "plot_error_rates", "plot_mask"]
