"""Trains a fused model under Lightning: python examples/lightning_training.py"""

import lightning
import torch
from torch import Tensor, nn

import epifuse


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        print(epifuse.fuse(self.net))  # still on the CPU, which is fine

    def training_step(self, x: Tensor) -> Tensor:
        loss = nn.functional.mse_loss(self.net(x), x.sin())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    trainer = lightning.Trainer(precision="bf16-mixed", max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(1024, 256), batch_size=128))  # type: ignore[arg-type]
    print(f"last loss {trainer.callback_metrics['loss']:.3f}")
