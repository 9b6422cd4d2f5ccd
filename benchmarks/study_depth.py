"""Pre-LN against Post-LN at 2, 6 and 12 layers, and residual scaling at 48."""

from typing import Any

from studies import parser, save, train

from modeling_gpt2b.diagnostics import plot_study
from modeling_gpt2b.diagnostics.figures import grid

SCHEDULE: dict[str, Any] = {"steps": 250, "batch_size": 8, "evaluations": 2}
SCALES = [1.0, 0.707, 0.102]  # none, √0.5, and 1/√(2 × 48)


def main() -> None:
    options = parser(__doc__).parse_args()
    variants = {"learning_rate": [1e-3, 3e-3], "norm_position": ["pre", "post"], "num_hidden_layers": [2, 6, 12]}
    norms = train(options, "norms", variants, {}, **SCHEDULE)
    deep = {"num_hidden_layers": 48}
    scaled = train(options, "residual_scale", {"residual_scale": SCALES}, deep, widths=[32], **SCHEDULE)

    figure, (left, right) = grid(2, columns=2, scale=1.3)
    plot_study(norms, by="num_hidden_layers", axis=left)
    plot_study(scaled, by="residual_scale", axis=right)
    left.set_title("Width 64")
    left.set_ylim(top=left.get_ylim()[1] + 0.2)  # room for the legend
    right.set_title("48 layers of width 32, Pre-LN")
    save(options, "depth", figure)


if __name__ == "__main__":
    main()
