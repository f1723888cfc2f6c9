"""Results as figures."""

from dro_transformer.report.figures.ecct import plot_bounds, plot_error_rates, plot_mask
from dro_transformer.report.figures.law import plot_worst_case
from dro_transformer.report.figures.style import save_figure
