# A diffusion UNet that trains beside a frozen half-precision VAE. Needs diffusers.
model: {factory: models/diffusion.py:unet}
models:
  vae: {factory: models/diffusion.py:vae, dtype: float16, frozen: true}
batch_size: 4
dims: {height: 512, width: 512}
inputs:
  images: {shape: [batch, 3, height, width], dtype: float16}
  noise: {shape: [batch, 4, height // 8, width // 8]}
  text: {shape: [batch, 77, 768]}
training: {precision: fp16-mixed, step_function: models/diffusion.py:step}
gpu: a100-40gb
