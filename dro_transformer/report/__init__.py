"""Tables, figures and the HTML page."""

from dro_transformer.report.ecct import plot_bounds, plot_error_rates, plot_mask

__all__ = ["plot_bounds", "plot_error_rates", "plot_mask"]
