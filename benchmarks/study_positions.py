"""Position schemes: held-out loss at the training length of 64 tokens, and at up to 8 times that."""

from studies import parser, save, train

from modeling_gpt2b.configuration_gpt2b import CHOICES
from modeling_gpt2b.diagnostics import plot_study


def main() -> None:
    options = parser(__doc__).parse_args()
    grid = {"position_embedding_type": list(CHOICES["position_embedding_type"])}
    study = train(
        options, "positions", grid, {}, steps=700, longer_lengths=[128, 256, 512], held_out_tokens=32768, evaluations=1
    )
    save(options, "positions", plot_study(study, by="length"))


if __name__ == "__main__":
    main()
