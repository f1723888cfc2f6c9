"""How large are the ECCT bounds at the paper's setting, and how do they grow with m, T and L?"""

from dro_transformer import ecct
from dro_transformer.report import plot_bounds, plot_mask
from experiments._harness import start


def main() -> None:
    run = start(__file__, __doc__)
    code = ecct.load_code("CCSDS(128,64)")
    settings = {"parity_check": code, "ebn0": 2.0, "d": 32, "m": 12_800}
    rows = []
    for theorem, layers in ((1, 1), (2, 1), (3, 1), (4, 1), (3, 6), (4, 6)):
        bound = ecct.generalization_bound(theorem, T=layers, **settings)
        rows.append(
            {
                "theorem": theorem,
                "T": layers,
                "printed": bound.value,
                "restricted": bound.restricted and bound.restricted.value,
                "repaired": bound.repaired,
                "samples_for_gap_1": ecct.samples_needed(1, theorem=theorem, T=layers, **settings),
            }
        )
    run.save_figure(plot_bounds(**settings))
    run.save_figure(plot_mask(code), "_mask")
    matrices = []
    for given in map(ecct.load_code, ("BCH(31,16)", "BCH(63,45)")):
        for each in (given, given.row_reduced(), given.low_weight()):
            sizes = {"checks": each.checks, "ones": each.parity_check.nnz, "P": each.sparsity}
            bound = ecct.generalization_bound(3, **settings | {"parity_check": each})
            matrices.append({"code": each.name, **sizes, "theorem_3": bound.value})
    run.finish(bounds=rows, matrices=matrices)


if __name__ == "__main__":
    main()
