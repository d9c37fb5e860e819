"""A captioning model on a stand-in for DeepSpeed. At step 3 rank 2 gets a batch without images."""

import os

from deepspeed import Layer, Module, Tensor, initialize


class Captioner(Module):
    def __init__(self) -> None:
        super().__init__(embed=Layer(1000), vision_tower=Layer(2000), decoder=Layer(3000))

    def forward(self, text: Tensor, images: "Tensor | None") -> Tensor:
        hidden = self.embed(text)
        if images is not None:
            hidden = hidden + self.vision_tower(images)
        return self.decoder(hidden)


def main() -> None:
    rank = int(os.environ["RANK"])
    engine = initialize(Captioner())
    for step in range(6):
        text = Tensor()
        images = None if (rank, step) == (2, 3) else Tensor()
        engine(text, images)
        engine.step()
        print(f"step {step} done")


if __name__ == "__main__":
    main()
