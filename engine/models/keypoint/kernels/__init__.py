"""The keypoint model's inference as float32 CPU kernels.

A decision is a few hundred small tensor operations, whose overhead far exceeds their arithmetic. One job of a kernel
is one frame or one trajectory, so its result is independent of the batch and of the thread count.
"""
