"""Image quality: one value per image, for NumPy arrays or tensors."""

from taskscope.metrics.quality import psnr, snr, ssim

__all__ = ["psnr", "snr", "ssim"]
