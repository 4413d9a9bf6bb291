"""Fused Full Product Softmax (InfoNCE) losses for two-tower models."""

from fpsloss.losses.fps import FPSLoss, fps_loss

__version__ = "0.1.0"
__all__ = ["FPSLoss", "fps_loss"]
