"""A stand-in for a CUDA device, on which the product's GPU branches run on a CPU with real values.

| File | Stands in for |
|---|---|
| `memory.py` | The device's memory: a tag on a CPU tensor's storage. It also reports the host's waits |
| `rules.py` | What CUDA refuses: mixed devices, `.numpy()`, a CPU's generator |
| `graphs.py` | CUDA graphs, which replay ATen's calls on the recorded addresses |
| `attention.py` | The flash and the memory-efficient kernels, with their rules for types and strides |
| `patches.py` | `torch.cuda`, autocast and NCCL |

It shows nothing of speed, real kernels, streams, races, the allocator, Triton or NCCL, so it is never a run on a GPU.
It patches private names of torch, for the whole process and for good.
"""
