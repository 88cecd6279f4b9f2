"""What the readers of every format say in the same words."""

from unetcl.errors import ModelError

OWN_STATISTICS = (
    "The model has batch norms in training mode. They use each image's own statistics, as in a batch of one."
)


def inputs_notes(channels: dict[str, int]) -> list[str]:
    """What to tell of a network whose inputs have these names and channels, if it has several."""
    listed = ", then ".join(f"{count} for {name!r}" for name, count in channels.items())
    return [f"The network's inputs are consecutive channels of one image: {listed}."] * (len(channels) > 1)


class AttentionError(ModelError):
    """One line, in place of a list of all the layers that a transformer is made of."""

    @classmethod
    def at(cls, layer: str) -> "AttentionError":
        return cls(
            f"The model has attention between pixels, first in {layer}, "
            "and unetcl runs only convolutional networks."
        )
