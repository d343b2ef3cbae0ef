"""These modules replay a step as a CUDA graph, for `trainer.cuda_graph`."""
